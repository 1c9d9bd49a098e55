"""Failures that other training settings may cure, so that a search can go on past them."""

from dino_extend.errors import DinoExtendError


class DivergenceError(DinoExtendError):
    """The model's outputs or weights are no longer finite."""


class MemoryShortageError(DinoExtendError):
    """A step did not fit in memory."""
