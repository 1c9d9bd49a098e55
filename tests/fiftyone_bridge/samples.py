"""Small FiftyOne datasets, and reading them as a spec's source."""

import secrets

from dino_extend.core.findings import Findings
from dino_extend.data.image_set import Coverage
from dino_extend.data.source import load_source
from dino_extend.prepare.alignment import align
from dino_extend.prepare.class_names import Vocabulary
from dino_extend.spec import load_spec
from tests.datasets import write_image

FRACTIONS = [0.1, 0.25, 0.3, 0.5]  # tests.datasets.CORNERS, in its images


def boxes(fo, *names, **attributes):
    return fo.Detections(
        detections=[fo.Detection(label=name, **{"bounding_box": FRACTIONS, **attributes}) for name in names]
    )


def verified(fo, positive=(), negative=()):
    return {
        f"{kind}_labels": fo.Classifications(classifications=[fo.Classification(label=name) for name in names])
        for kind, names in (("positive", positive), ("negative", negative))
    }


def make_dataset(fo, folder, *samples):
    """Each sample is a mapping of fields. Its image is NUMBER.jpg, unless it has a filepath."""
    dataset = fo.Dataset(f"bats-{secrets.token_hex(4)}")
    dataset.add_samples(
        fo.Sample(**{"filepath": fields.get("filepath") or str(write_image(folder / f"{number}.jpg")), **fields})
        for number, fields in enumerate(samples)
    )
    return dataset


def as_source(entry):
    return load_spec({"dataset": {"train_data_sources": entry}}).dataset.train_data_sources[0]


def read(entry, role="train"):
    findings = Findings()
    return load_source(role, as_source(entry), findings), findings


def states(source, classes, aliases=None):
    """For each image, a letter a class: Complete, Incomplete or Unlabelled."""
    coverage = align(source, classes, Vocabulary(aliases or {}, ()), Findings()).images.coverage
    return ["".join(Coverage(level).name[0] for level in image) for image in coverage]
