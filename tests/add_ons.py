"""Add-ons that were never trained, for the tests that need only their structure."""

from dataclasses import replace

import torch

from dino_extend.checkpoint.add_on_file import save_add_on, unused_name
from dino_extend.checkpoint.detector import architecture_of, checkpoint_of, extended_to_train
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.checkpoint.surgery import add_classes, add_ons_of, with_add_ons
from dino_extend.core.classes import file_stem
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.add_ons.config import AddOnConfig
from dino_extend.models.add_ons.kinds import head_for
from dino_extend.spec import ModelSpec

DEPTHS = ("auto", "decoder", "encoder", "backbone")  # `auto` is the dense head


def with_add_on(checkpoint, *names, depth="auto", size=None, noise=0.0, bias=0.0):
    """With an add-on for these new classes, as training starts it. `noise` and `bias` then stand in for training."""
    own_size = checkpoint.metadata.preprocessing or Preprocessing()
    grown = add_classes(checkpoint, names)
    config = AddOnConfig(
        unused_name(file_stem(names), grown),
        head_for(architecture_of(grown), depth),
        tuple(range(checkpoint.num_classes, grown.num_classes)),
        own_size.with_size(size) if size else own_size,
    )
    start = with_add_ons(grown, [*add_ons_of(grown), (config, {})])
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(sum(config.name.encode()))
        model = extended_to_train(start, ModelSpec())
        for weight in model.add_ons[-1].parameters():
            weight += noise * torch.randn_like(weight)
        model.add_ons[-1].class_head.bias += bias
    return checkpoint_of(model, start, replace(start.metadata, preprocessing=own_size))


@torch.no_grad()
def outputs_of_class(model, name, *inputs):
    """The logits and boxes of the queries that detect it."""
    class_id, output, first = model.classes.index(name), model(*inputs), 0
    for queries in model.query_sets:
        if class_id in queries.columns:
            own = slice(first, first + queries.size)
            return output.pred_logits[:, own, class_id], output.pred_boxes[:, own]
        first += queries.size
    raise AssertionError(f"No queries detect {name}.")


def same_classes(old, new, *inputs):
    """The names of the classes whose outputs are equal in every bit."""
    shared = [name for name in old.classes if name in new.classes]
    return [name for name in shared if all(map(torch.equal, *(outputs_of_class(m, name, *inputs) for m in (old, new))))]


def write_add_on(base, name, path, bias=0.0):
    """The file of an add-on for one class."""
    checkpoint = with_add_on(open_checkpoint(base), name, bias=bias)
    save_add_on(checkpoint, checkpoint.metadata.add_ons[-1].name, path)
    return path
