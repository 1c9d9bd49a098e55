"""Record the keys and outputs of MMDetection's, TAO's and IDEA's own models as tests/cases/recorded, and compare ours.

    MMDET_PEER=... TAO_PEER=... IDEA_PEER=... python -m tests.record_cases [--published] [NAME ...]

tests/mmdetection_peer.py, .ci/run and tests/idea_peer.py say how to get the three. `--published` records nothing, and
compares the published models at their full size, with random weights.
"""

import argparse
import json
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import dino_extend
from tests import idea_peer, mmdetection_peer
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
SMALL_IDEA = SMALL_TAO | {"num_queries": 100, "dn_labelbook_size": len(CLASSES)}
IDEAS_SMALL_SWIN = {"embed_dim": 8, "depths": [2, 2, 3, 2], "num_heads": [1, 2, 2, 4]}
IDEAS_FIVE_SCALES = {"num_feature_levels": 5, "return_interm_indices": [0, 1, 2, 3], "pe_temperatureH": 30}

# By a name that starts with the framework's: the arguments of that framework's function below.
CASES = {
    "mmdetection_r50": (R50, SMALL),
    "mmdetection_swin": (SWIN_L, SMALL | SMALL_SWIN),
    "tao_swin": ({"backbone": "swin_tiny_224_1k", **SMALL_TAO},),
    "idea_r50": ("DINO_4scale", SMALL_IDEA, {}),
    "idea_swin": ("DINO_4scale_swin", SMALL_IDEA | IDEAS_FIVE_SCALES, IDEAS_SMALL_SWIN),
}
PUBLISHED = {
    "mmdetection_r50": (R50, {}),
    "mmdetection_r50_improved": ("dino-4scale_r50_improved_8xb2-12e_coco", {}),
    "mmdetection_swin_l": (SWIN_L, {}),
    "tao_swin_b": ({"backbone": "swin_base_384_22k", **FIVE_SCALES},),
    "idea_r50": ("DINO_4scale", {}, {}),
    "idea_r50_5scale": ("DINO_5scale", {}, {}),
    "idea_swin_l": ("DINO_4scale_swin", {}, {}),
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
    return model, "model.", {}, lambda images, padding: by_layer(model(torch.cat([images, padding[:, None]], dim=1)))


def idea_model(config, changes, swin):
    model, args = idea_peer.build_model(config, changes, swin)
    return model, "", {"args": args}, lambda *batch: by_layer(idea_peer.outputs(model, *batch))


def by_layer(last):
    return [torch.stack([each[key] for each in (*last["aux_outputs"], last)]) for key in ("pred_logits", "pred_boxes")]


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
def run_case(name, arguments, record):
    build = {"mmdetection": mmdetection_model, "tao": tao_model, "idea": idea_model}[name.partition("_")[0]]
    model, prefix, extras, run = build(*arguments)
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
        if "args" in extras:
            values["arguments"] = json.dumps(vars(extras["args"]))
        np.savez_compressed(RECORDED / f"{name}.npz", **values, **extras.get("meta", {}))
        (RECORDED / f"{name}.tsv").write_text("\n".join(rows) + "\n")
    with tempfile.TemporaryDirectory() as folder:
        torch.save({"model" if "args" in extras else "state_dict": state, **extras}, path := Path(folder) / "model.pth")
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
        run_case(name, cases[name], record=not arguments.published)


if __name__ == "__main__":
    main()
