"""Steps that preparing for training and for evaluation share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from dino_extend.data.findings import Findings
from dino_extend.data.image_set import ImageSet
from dino_extend.data.source import Source, load_source
from dino_extend.experiment.alignment import Aligned
from dino_extend.experiment.start import Start
from dino_extend.messages import text_table
from dino_extend.spec import DataSource


def load_sources(by_role: Mapping[str, Sequence[DataSource]], findings: Findings) -> list[Source]:
    """The sources that can be read. One that has two roles is read once."""
    sources: list[Source] = []
    for role, specs in by_role.items():
        for spec in specs:
            same = next((source for source in sources if source.spec == spec and source.role != "replay"), None)
            with findings.catching("unreadable_source"):
                sources.append(replace(same, role=role) if same else load_source(role, spec, findings))
    return sources


def join_images(parts: Sequence[Aligned], num_classes: int) -> ImageSet:
    nothing = ImageSet(
        encoded_paths=np.zeros(0, dtype=bytes),
        sizes=np.zeros((0, 2), dtype=np.int64),
        coverage=np.zeros((0, num_classes), dtype=np.uint8),
        starts=np.zeros(1, dtype=np.int64),
        boxes=np.zeros((0, 4), dtype=np.float32),
        rows=np.zeros(0, dtype=np.int64),
        crowd=np.zeros(0, dtype=bool),
    )
    return ImageSet.join([nothing, *(part.images for part in parts)])


def note_names_from_data(start: Start, findings: Findings) -> None:
    if start.named_by_data:
        table = text_table(("row", "name"), enumerate(start.classes)).replace("\n", "\n    ")
        message = "The unnamed rows take their names from the data, in id order. model.classes overrides this."
        findings.note("names_from_data", f"{message}\n    {table}")
