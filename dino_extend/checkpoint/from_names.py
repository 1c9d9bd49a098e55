"""An accurate add-on that knows its classes only by their names."""

from collections.abc import Mapping
from dataclasses import replace

from dino_extend.checkpoint.add_on_file import unused_name
from dino_extend.checkpoint.encoders import embed_phrases, load_encoders
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.surgery import add_classes, add_ons_of, trained_part, with_add_ons
from dino_extend.core.classes import file_stem
from dino_extend.models.add_ons.accurate import AccurateAddOn
from dino_extend.models.add_ons.config import AccurateConfig, AddOnConfig


def with_named_add_on(checkpoint: Checkpoint, phrases: Mapping[str, str], head: AccurateConfig) -> Checkpoint:
    """`phrases` describes each new class, by name. The add-on comes last."""
    trained = trained_part(checkpoint)
    grown = add_classes(trained, list(phrases))
    add_on = AccurateAddOn(len(phrases), load_encoders(head))
    add_on.probe.text.copy_(embed_phrases(head, list(phrases.values())))
    class_ids = tuple(range(trained.num_classes, grown.num_classes))
    config = AddOnConfig(unused_name(file_stem(phrases), grown), head, class_ids, head.input_size)
    grown = replace(grown, metadata=replace(grown.metadata, failures=()))
    return with_add_ons(grown, [*add_ons_of(grown), (config, add_on.state_dict())])
