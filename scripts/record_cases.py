"""Record the keys and outputs of MMDetection's and TAO's own models as tests/cases/recorded, and compare ours.

    MMDET_PEER=... TAO_PEER=... python -m scripts.record_cases [--published] [NAME ...]

tests/mmdetection_peer.py and .ci/run say how to install the two. `--published` records nothing, and compares the
published models at their full size, with random weights.
"""

import argparse
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import dino_extend
from tests import mmdetection_peer
from tests.recorded_cases import CLASSES, INDEX, RECORDED, case_batch, fill
from tests.tao_cases import make_batch
from tests.tao_peer import PEER

R50, SWIN_L = "dino-4scale_r50_8xb2-12e_coco", "dino-5scale_swin-l_8xb2-12e_coco"
SMALL = {"num_queries": 100, "bbox_head.num_classes": len(CLASSES), "encoder.num_layers": 1}
SMALL |= {f"{part}.layer_cfg.ffn_cfg.feedforward_channels": 32 for part in ("encoder", "decoder")}
SMALL_SWIN = {"backbone.embed_dims": 8, "backbone.depths": [2, 2, 3, 2], "backbone.num_heads": [1, 2, 2, 4]}
SMALL_SWIN |= {"neck.in_channels": [8, 16, 32, 64], "decoder.num_layers": 2}
SMALL_SWIN |= {"positional_encoding.offset": -0.5, "positional_encoding.temperature": 10000}  # the "improved" config's
SMALL_TAO = {"num_classes": len(CLASSES), "enc_layers": 1, "dec_layers": 2, "dim_feedforward": 32}
FIVE_SCALES = {"num_feature_levels": 5, "return_interm_indices": [0, 1, 2, 3, 4]}

# MMDetection's config and changes to its model, or None and the arguments of TAO's model.
CASES = {
    "mmdetection_r50": (R50, SMALL),
    "mmdetection_swin": (SWIN_L, SMALL | SMALL_SWIN),
    "tao_swin": (None, {"backbone": "swin_tiny_224_1k", **SMALL_TAO}),
}
PUBLISHED = {
    "mmdetection_r50": (R50, {}),
    "mmdetection_r50_improved": ("dino-4scale_r50_improved_8xb2-12e_coco", {}),
    "mmdetection_swin_l": (SWIN_L, {}),
    "tao_swin_b": (None, {"backbone": "swin_base_384_22k", **FIVE_SCALES}),
}


def mmdetection_model(name, changes):
    """The model, the prefix of its keys, the rest of its file, and a function for its logits and boxes."""
    config = mmdetection_peer.published_config(name)
    config.merge_from_dict({f"model.{key}": value for key, value in changes.items()})
    text = type(config)({key: config[key] for key in ("model", "test_dataloader")}).pretty_text
    model = mmdetection_peer.build_model(config)
    return model, "", {"meta": {"cfg": text}}, lambda *batch: mmdetection_peer.layer_outputs(model, *batch)


def tao_model(options):
    model = runpy.run_path(str(PEER))["build_model"](layout=7, **options).eval()

    def run(images, padding):
        last = model(torch.cat([images, padding[:, None]], dim=1))
        return [
            torch.stack([each[key] for each in (*last["aux_outputs"], last)]) for key in ("pred_logits", "pred_boxes")
        ]

    return model, "model.", {}, run


def fill_weights(state):
    """In place. Returns the rows of the table of keys."""
    owners, rows = {}, ["key\tshape\ttied_to"]
    for key, tensor in state.items():
        owner = owners.setdefault(tensor.data_ptr(), key)
        if owner == key and not key.endswith(INDEX):
            tensor.copy_(fill(key, tuple(tensor.shape)))
        rows.append(f"{key}\t{'x'.join(map(str, tensor.shape))}\t{'' if owner == key else owner}")
    return rows


@torch.no_grad()
def run_case(name, config, changes, record):
    model, prefix, extras, run = mmdetection_model(config, changes) if config else tao_model(changes)
    state = model.state_dict(prefix=prefix)
    rows = fill_weights(state)
    images, padding = case_batch() if record else make_batch()[:2]
    with mock.patch("torch.topk", wraps=torch.topk) as ranking:
        padded, unpadded = run(images, padding), run(images[:1], padding[:1])
    if record:
        values = {"logits": padded[0], "boxes": padded[1]}
        values |= {"unpadded_logits": unpadded[0][-1], "unpadded_boxes": unpadded[1][-1]}
        values["frozen"] = [prefix + key for key, weight in model.named_parameters() if not weight.requires_grad]
        if indices := [state[key] for key in state if key.endswith(INDEX)]:
            values[INDEX] = indices[0]  # every block has the same
        np.savez_compressed(RECORDED / f"{name}.npz", **values, **extras.get("meta", {}))
        (RECORDED / f"{name}.tsv").write_text("\n".join(rows) + "\n")
    with tempfile.TemporaryDirectory() as folder:
        torch.save({"state_dict": state, **extras}, path := Path(folder) / "model.pth")
        ours = dino_extend.load(path)
    chosen = [torch.topk(*call.args, **call.kwargs).indices for call in ranking.call_args_list]
    print(f"{name}, padded: {difference(ours, ours.encode(images, padding), padded, chosen[0])}")
    print(f"{name}, unpadded: {difference(ours, ours.encode(images[:1]), unpadded, chosen[1])}")


def difference(ours, memory, theirs, chosen):
    """Under their ranking of the proposals, since rounding can swap two whose scores all but tie."""
    own, swapped = ours.head(memory).matching, ours.head(memory, chosen=chosen).matching
    logits, boxes = ((a[1:] - b).abs().max() for a, b in zip(swapped, theirs, strict=True))
    moved = (own.boxes[0] - swapped.boxes[0]).abs().amax(-1) > 1e-4
    gap = (own.logits[0].amax(-1) - swapped.logits[0].amax(-1)).abs().max()
    return f"logits within {logits:.1e}, boxes within {boxes:.1e}; {moved.sum()} proposals swapped, {gap:.1e} apart"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--published", action="store_true")
    arguments = parser.parse_args()
    cases = PUBLISHED if arguments.published else CASES
    for name in arguments.names or cases:
        run_case(name, *cases[name], record=not arguments.published)


if __name__ == "__main__":
    main()
