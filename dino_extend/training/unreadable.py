"""Pictures that turn out to be corrupt in the middle of a run."""

from collections.abc import Mapping

from dino_extend.errors import DinoExtendError
from dino_extend.messages import warn
from dino_extend.training.ranks import gather, rank_and_count

ALWAYS_TOLERATED = 10
TOLERATED_SHARE = 0.01


class UnreadablePictures:
    """A few are skipped, so that one bad file does not end a long run. Many mean that the data is gone."""

    def __init__(self, pictures: int) -> None:
        self.limit = max(ALWAYS_TOLERATED, int(TOLERATED_SHARE * pictures))
        self.reasons: dict[str, str] = {}  # by path

    def count(self, reasons: Mapping[str, str]) -> None:
        for path in sorted(reasons.keys() - self.reasons.keys()):
            self.reasons[path] = reasons[path]
            if len(self.reasons) > self.limit:
                raise DinoExtendError(
                    f"More than {self.limit} pictures cannot be read, so training has stopped. Once they are "
                    f"repaired, the same command resumes it. The latest: {reasons[path]}"
                )
            warn(f"Skipping unreadable picture {len(self.reasons)} of at most {self.limit}. {reasons[path]}")

    def count_other_ranks(self) -> None:
        """Only the first rank prints, so it must learn what the others skipped."""
        for reasons in gather({rank_and_count()[0]: dict(self.reasons)}):
            self.count(reasons)
