"""The add-ons in ONNX Runtime: their latency beside the base's, and what INT8 costs in AP.

    python -m benchmarks onnx_runtime OUT [--parts latency int8]

OUT is that of the suite, whose accurate and fast tasks must have finished. `latency` exports DETR alone and with each
of aquarium's add-ons, and runs the files, and then the same models in PyTorch, in turn on one image.
`int8` exports every set's accurate add-on beside a tiny base, which has DETR's preprocessing and saves its time.
"""

import argparse
import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np
import onnxruntime
import torch

import dino_extend
from benchmarks import datasets
from benchmarks.datasets import DETR, dataset
from benchmarks.families import write_random_model
from dino_extend.core.detections import Detections
from dino_extend.core.display import text_table
from dino_extend.data.images import open_image
from dino_extend.evaluation.metrics import score

SETS, ROUNDS = ("aquarium", "helmets", "thermal", "raccoon"), 7


def validation(name: str) -> dict:
    return datasets.read_coco(dataset(name) / "val_new.json")


def add_ons_of(output: Path, runs: list[str]) -> list[Path]:
    return [next((output / f"{run}-0/added").glob("*.safetensors")) for run in runs]


def exported(output: Path, runs: list[str], *, int8: bool = False, base: str | Path = DETR) -> Path:
    """End to end. It is checked on one image of each run's set."""
    folder = output / "onnx" / "+".join([Path(base).name, *runs, *["int8"] * int8])
    if not (path := folder / "model.onnx").exists():
        (folder / "images").mkdir(parents=True, exist_ok=True)
        for name in [run.partition("-")[2] for run in runs] or SETS[:1]:
            shutil.copy(dataset(name) / "images" / validation(name)["images"][0]["file_name"], folder / "images")
        options = {"images": folder / "images", "end_to_end": True, "int8": int8}
        print(dino_extend.export(checkpoint=base, add_ons=add_ons_of(output, runs), output=path, **options).checks)
    return path


def session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or an idle session would slow the next
    return onnxruntime.InferenceSession(path, options)


def latency(output: Path) -> str:
    runs = {"DETR": [], "With the fast add-on": ["fast-aquarium"], "With the accurate add-on": ["accurate-aquarium"]}
    files = {title: exported(output, own) for title, own in runs.items()}
    files["The same in INT8"] = exported(output, ["accurate-aquarium"], int8=True)
    image = np.asarray(open_image(next((files["DETR"].parent / "images").iterdir())))
    in_onnx = timed([partial(session(path).run, None, {"image": image}) for path in files.values()])
    in_torch = timed(
        [partial(dino_extend.load(DETR, add_ons=add_ons_of(output, own)).predict, image) for own in runs.values()]
    )
    sizes = (f"{path.stat().st_size / 1e6:.0f}" for path in files.values())
    rows = list(zip(files, in_onnx, sizes, [*in_torch, ""], strict=True))
    return text_table(("Model", "ONNX Runtime", "File, MB", "PyTorch"), rows)


def timed(calls: list[Callable[[], object]]) -> list[str]:
    """Each one's median time, and its ratio to the first's. They take turns, so that drift affects them alike."""
    rounds = [[timeit(call, number=1) for call in calls] for _ in range(ROUNDS + 1)]
    medians = np.median(rounds[1:], axis=0)
    return [f"{1000 * seconds:,.0f} ms ({seconds / medians[0]:.2f})" for seconds in medians]


def int8(output: Path) -> str:
    tiny = write_random_model("detr", output / "onnx/random")
    base = dino_extend.remap(tiny, input_size="800,1333", output=output / "onnx/tiny").output
    model, rows = session(exported(output, [f"accurate-{name}" for name in SETS], int8=True, base=base)), []
    classes = json.loads(model.get_modelmeta().custom_metadata_map["classes"])
    for name in SETS:
        images = datasets.image_set(validation(name), dataset(name) / "images", classes)
        found = [Detections(*model.run(None, {"image": np.asarray(open_image(path))})) for path in images.paths()]
        in_torch = json.loads((output / f"accurate-{name}-0/result.json").read_bytes())["AP"]
        rows.append((name, f"{in_torch:.1f}", f"{100 * score(images, found, classes).mAP:.1f}"))
    return text_table(("Set", "AP in PyTorch", "AP in INT8"), rows)


def main() -> None:
    parts = {"latency": latency, "int8": int8}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=lambda name: Path(name).absolute())
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for name in options.parts:
        print(parts[name](options.output), flush=True)
