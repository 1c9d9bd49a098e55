"""The labelled images of a review, read as `add` reads them and with any earlier decisions applied."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dino_extend.core.classes import is_background, name_key, short_list
from dino_extend.core.display import notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.data.groups import SimilarImages
from dino_extend.data.identity import file_digests
from dino_extend.data.image_set import ImageSet
from dino_extend.data.source import Source
from dino_extend.prepare.alignment import align, join_images
from dino_extend.prepare.class_names import Vocabulary
from dino_extend.prepare.decisions import KIND, with_decisions
from dino_extend.prepare.negatives import with_negatives
from dino_extend.prepare.report import raise_on_errors
from dino_extend.reviewing.subject import Subject
from dino_extend.scaffold.joining import join_datasets
from dino_extend.scaffold.parts import Part, Splits, labelled_classes_key
from dino_extend.scaffold.splits import find_splits
from dino_extend.scaffold.tree import role_of, words_in


@dataclass(frozen=True)
class Labelled:
    classes: list[str]  # those under review, as the model spells them if it has them
    images: ImageSet
    digests: list[str]
    parts: np.ndarray  # (images,) the number of each image's source
    held_out: np.ndarray  # (images,) bool; stated to be for validation or test
    from_pool: np.ndarray  # (images,) bool; labelled by accepting a model's boxes, which would flatter it

    def unseen_by(self, subject: Subject, *, is_all: bool) -> np.ndarray:
        """The indices of the images that the model did not train on, nor on a copy or a neighbouring frame."""
        held_out = self.held_out | is_all
        unseen = subject.unseen(self.classes, self.digests, self.parts, held_out)
        if unseen.any() and not unseen.all():
            unseen[list(SimilarImages(self.images.paths()).leaks(unseen, ~unseen))] = False
        return np.flatnonzero(unseen & ~self.from_pool)


def read_labelled(data: Sequence[Path], subject: Subject, used: Mapping[str, set[str]]) -> Labelled:
    """`used` has the paths of the "train" and "val" images of the model's training, which win over folder names."""
    findings, vocabulary = Findings(), Vocabulary.of(subject.spec)
    datasets = [find_splits(path, findings, skip_broken=subject.spec.dataset.skip_broken) for path in data]
    raise_on_errors(findings)
    named = {one for path, splits in zip(data, datasets, strict=True) for one in _held_out_paths(path, splits)}
    stated = (named | used["val"]) - used["train"]
    joined = join_datasets(datasets, findings)
    sources = [_source(role, part, parts) for role, parts in joined.items() for part in parts]
    sources = with_decisions(sources, subject.spec.dataset.decisions, vocabulary, findings)
    classes = _classes(sources, subject, vocabulary, data)
    aligned = [with_negatives(align(source, classes, vocabulary, findings), classes, findings) for source in sources]
    raise_on_errors(findings)
    for finding in findings.at("warning"):
        warn(str(finding))
    images = join_images(aligned, len(classes))
    parts = np.arange(len(sources)).repeat([len(source.files.paths) for source in sources])
    digests, paths = file_digests(images.paths()), map(os.path.normpath, images.paths())
    held_out, from_pool = (
        np.array([path in stated for path in paths]),
        [one.annotations.format == KIND for one in sources],
    )
    return Labelled(classes, images, digests, parts, held_out, np.array(from_pool)[parts])


def _source(role: str, part: Part, split: Sequence[Part]) -> Source:
    """Labelled for the same classes as when training reads it."""
    spec = part.whole.spec.model_copy(update=labelled_classes_key(part, split))
    return replace(part.source, role=role, spec=spec, boxed_elsewhere=frozenset(part.whole.boxed_categories))


def _held_out_paths(data: Path, splits: Splits) -> set[str]:
    """A validation file that is given alone is read as the training split."""
    words = set(words_in(data.stem)) - {"instances", "annotations", "labels"}
    name = [word for word in words if not word.isdigit()]  # all of it, since crash_test_dummies is no test set
    is_held_out = len(name) == 1 and role_of(name[0]) in ("val", "test")
    return {
        path for role, parts in splits.items() if role != "train" or is_held_out for one in parts for path in one.paths
    }


def _classes(sources: Sequence[Source], subject: Subject, vocabulary: Vocabulary, data: Sequence[Path]) -> list[str]:
    spelt = vocabulary.as_in_model(vocabulary.lacking(sources, []), subject.classes)
    names = [name for name in {name_key(name): name for name in spelt}.values() if not is_background(name)]
    if not names:
        raise DinoExtendError(
            f"There are no boxes to review in {short_list(list(map(str, data)))}. Export the data with its labels."
        )
    frozen = [name for name in names if subject.detects(name) and not subject.add_on_for(name)]
    if not (frozen and any(map(subject.add_on_for, names))):
        return names
    notice(f"The review leaves out {short_list(frozen)}, as training an add-on cannot change the base's classes.")
    return [name for name in names if name not in frozen]
