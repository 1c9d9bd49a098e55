"""How many processes load pictures."""

from lightning_fabric.utilities.data import suggested_max_num_workers


def worker_count(asked: int) -> int:
    """TAO's default of 8 would only slow a machine with fewer cores."""
    return min(asked, suggested_max_num_workers(1))
