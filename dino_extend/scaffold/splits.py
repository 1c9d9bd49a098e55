"""Which annotations are for training, validation and test. Where that is in doubt, nothing is guessed."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from dino_extend.classes import short_list
from dino_extend.errors import DinoExtendError
from dino_extend.messages import notice
from dino_extend.scaffold.candidates import Candidate, find_candidates
from dino_extend.scaffold.tree import DatasetTree, shared_words


def choose_splits(tree: DatasetTree) -> dict[str, Candidate]:
    """By role. There is always a training split."""
    candidates = find_candidates(tree)
    splits = {"train": _training_split(candidates, tree)}
    for role in ("val", "test"):
        others = [other for other in candidates if other.role == role and other != splits["train"]]
        nearest = _nearest(others, splits["train"])
        if len(nearest) == 1:
            splits[role] = nearest[0]
        elif nearest:
            notice(f"The {role} set could be any of {_names(nearest)}. Add one as dataset.{role}_data_sources.")
    return splits


def _training_split(candidates: Sequence[Candidate], tree: DatasetTree) -> Candidate:
    data = tree.root / tree.given
    if data.is_file() and data.suffix.lower() == ".json":
        return Candidate(tree.given)
    given = PurePosixPath(tree.given).parent.as_posix() if data.is_file() else tree.given  # a label, or data.yaml
    within = [other for other in candidates if PurePosixPath(other.name).is_relative_to(given)]
    if not within:
        raise DinoExtendError(
            f"Found no annotations in {data}: no COCO file with boxes, and no Pascal VOC, YOLO or KITTI files "
            "that are named after pictures. Export the data in one of those formats, along with its pictures."
        )
    likely = _with_role(within, "train") or _with_role(within, None) or within
    if len(likely) > 1:
        raise DinoExtendError(
            f"The training set in {data} could be any of {_names(likely)}. "
            f"Give the right one as DATA, such as {tree.root / likely[0].name}."
        )
    return likely[0]


def _with_role(candidates: Sequence[Candidate], role: str | None) -> list[Candidate]:
    return [candidate for candidate in candidates if candidate.role == role]


def _nearest(candidates: Sequence[Candidate], train: Candidate) -> list[Candidate]:
    """instances_val2017.json goes with instances_train2017.json, and not with the files of 2014."""

    def likeness(other: Candidate) -> tuple[bool, int]:
        return other.is_coco == train.is_coco, shared_words(other.name, train.name)

    return [other for other in candidates if likeness(other) == max(map(likeness, candidates))]


def _names(candidates: Sequence[Candidate]) -> str:
    return short_list([candidate.name for candidate in candidates])
