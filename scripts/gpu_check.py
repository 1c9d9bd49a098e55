"""Everything that only a GPU can show, in one go. It needs no network and no data.

    python scripts/gpu_check.py [--peer PATH/peer.py] [--only TEXT ...]

It checks the Triton kernels, trains in each precision, and prints benchmarks. It runs `train` and `evaluate` in every
mode and for each of transformers' families, and then `add` with both add-ons, `predict`, `label` and the plugin.
It holds speed, memory and waits for the GPU to the targets in gpu_targets.py; the step's target needs `--peer`.
With the tensorrt package, it also exports the demo's detector, builds engines from it and verifies them.
A part that fails does not stop the others; the exit status is 1 if any did. `--device cpu --small` tries the script.
"""

import argparse
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for `benchmarks`, and the tests' tiny models

import gpu_features as features
import gpu_targets
import torch

import dino_extend
from benchmarks import attention, step
from benchmarks.step import DTYPES, Workload
from dino_extend.core.devices import pick_device
from dino_extend.models.architecture import Architecture, FanConfig
from dino_extend.models.transformers.families import FAMILIES
from dino_extend.ops import TOLERANCES, backend_name, check_kernel
from dino_extend.toy import DETECTOR
from dino_extend.toy.scenes import write_scenes
from dino_extend.training.hardware import choose_precision

TRAINING_STEPS = 12  # fp16's loss scaler may skip the first few
ENGINE_SCENES = 64  # enough that rounding alone moves no class by a point
ROOM_FOR_BOTH_SIDES = 30e9  # bytes; on a smaller card, the benchmarks use activation checkpointing
SMALL = Architecture(FanConfig(16, 1, 2, 0, (1, 1), (8, 16), 16), 4, 5, width=32, encoder_layers=1, decoder_layers=1)


def check_kernels(device: str) -> str:
    lines = []
    for name, dtype in DTYPES.items():
        error, backend = max(check_kernel(device, dtype).values()), backend_name(device, dtype)
        lines.append(f"{name}: {backend}, largest error {error:.1e} of {TOLERANCES[dtype]:.1e} allowed")
        if not error <= TOLERANCES[dtype] or backend == "reference":
            raise AssertionError(lines[-1])
    return "\n".join(lines)


def check_training(workload: Workload) -> str:
    """Repeated steps on one batch must lower its loss."""
    ours = step.Ours(workload)
    losses = torch.stack([ours.step() for _ in range(TRAINING_STEPS)])
    summary = f"loss {losses[0]:.2f} -> {losses[-1]:.2f} in {TRAINING_STEPS} steps"
    if not (losses.isfinite().all() and losses[-1] < losses[0]):
        raise AssertionError(summary)
    return summary


def lacking(*packages: str) -> str | None:
    names = [name for name in packages if find_spec(name) is None]
    return f"Skipped: {', '.join(names)} is not installed." if names else None


def in_a_folder(check: Callable[..., str], *arguments: object, needs: str = "", **options: object) -> Callable[[], str]:
    def part() -> str:
        with tempfile.TemporaryDirectory() as folder:
            return lacking(*needs.split()) or check(Path(folder), *arguments, **options)

    return part


def feature_parts(device: str, small: bool) -> dict[str, Callable[[], str]]:
    """A small run keeps one part of each kind."""
    effort, parts = features.REHEARSAL if small else features.Effort(), {}
    for mode in ("distill", "auto") if small else ("off", "distill", "auto", *features.DEPTHS):
        parts[f"train and evaluate, {mode}"] = in_a_folder(features.check_run, device, mode, effort)
    for family, mode in [("detr", "exact")] if small else product(FAMILIES, ("distill", "exact")):
        arguments = (device, mode, features.REHEARSAL, family)
        parts[f"transformers' {family}, {mode}"] = in_a_folder(features.check_run, *arguments)
    for kind in ("accurate", "fast"):
        parts[f"add, {kind}"] = in_a_folder(features.check_add, device, effort, fast=kind == "fast", needs="pytest")
    parts["The plugin"] = in_a_folder(features.check_plugin, device)
    parts["predict"] = in_a_folder(features.check_predict, device)
    parts["predict in half precision"] = in_a_folder(features.check_predict, device, half=True)
    parts["predict in tiles"] = in_a_folder(features.check_predict, device, tiled=True)
    parts["Video"] = in_a_folder(features.check_video, device, needs="av")
    parts["label with a checkpoint"] = in_a_folder(features.check_label)
    for family in features.LABELLERS[:1] if small else features.LABELLERS:
        parts[f"label with {family}"] = in_a_folder(features.check_label, family, needs="pytest")
    return parts


def check_engine(device: str, *, plugin: bool, fp16: bool) -> str:
    if skipped := lacking("onnx", "onnxruntime", "tensorrt"):
        return skipped
    if device != "cuda":
        return "Skipped: TensorRT needs a GPU."
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        spec = {
            "results_dir": folder,
            "dataset": {"test_data_sources": write_scenes(folder / "scenes", ENGINE_SCENES, seed=2)},
            "export": {"checkpoint": DETECTOR, "onnx_file": folder / "model.onnx", "plugin": plugin, "fp16": fp16},
            "gen_trt_engine": {"tensorrt": {"data_type": "fp16" if fp16 else "fp32", "max_batch_size": 2}},
        }
        dino_extend.export(spec)
        built = dino_extend.gen_trt_engine(spec)
    if not built.ok:
        raise AssertionError(built)
    return str(built)


def run_demo() -> str:
    with tempfile.TemporaryDirectory() as folder:
        return str(dino_extend.demo(Path(folder) / "demo"))


def plan(device: str, small: bool, peer: Path | None) -> dict[str, Callable[[], object]]:
    workload = Workload(device, size=(96, 64), architecture=SMALL) if small else Workload(device)
    if device == "cuda" and torch.cuda.mem_get_info()[1] < ROOM_FOR_BOTH_SIDES:
        workload = replace(workload, recompute=True)
    shapes = [(8, 12), (4, 6)] if small else attention.LEVEL_SHAPES
    fastest = choose_precision("auto", torch.device(device))
    parts: dict[str, Callable[[], object]] = {"Kernels": partial(check_kernels, device)}
    for precision in dict.fromkeys(["fp32", "fp16", fastest]):
        parts[f"Training in {precision}"] = partial(
            check_training, replace(workload, precision=precision, recompute=True)
        )
        parts[f"Attention in {precision}"] = partial(attention.benchmark, device, DTYPES[precision], 7, shapes)
    for precision in dict.fromkeys([fastest] if small else ["fp32", fastest]):
        parts[f"Step in {precision}"] = partial(step.benchmark, replace(workload, precision=precision))
    parts |= feature_parts(device, small)
    for plugin, fp16 in product((False, True), repeat=2):
        title = f"Engine in {'fp16' if fp16 else 'fp32'}, {'with the plugin' if plugin else 'portable'}"
        parts[title] = partial(check_engine, device, plugin=plugin, fp16=fp16)
    if device == "cpu":
        return parts | {"The run for an 8 GB card": partial(gpu_targets.train_on_noise, workload)}
    parts["Target: attention"] = partial(gpu_targets.check_attention, peer)
    if peer:
        parts["Target: the step"] = partial(gpu_targets.check_step, replace(workload, precision=fastest), peer)
    parts["Target: an 8 GB card"] = partial(gpu_targets.check_small_card, workload)
    parts["The demo"] = run_demo
    return parts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--small", action="store_true", help="a toy model and toy images")
    parser.add_argument("--peer", type=Path, help="as for benchmarks/step.py")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="the parts with this in their title")
    args = parser.parse_args()
    if args.device == "cuda" and pick_device().type != "cuda":  # which says why, if there is a card
        sys.exit("PyTorch has no GPU to use. To try this script without one, pass --device cpu --small.")
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # `evaluate` and `label` would take a GPU
    everything = plan(args.device, args.small, args.peer)
    parts = {title: part for title, part in everything.items() if any(text in title for text in args.only)}
    if not parts:
        sys.exit(f"--only matches none of: {'; '.join(everything)}")
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if args.device == 'cuda' else 'the CPU'}")
    failed = []
    for title, part in parts.items():
        print(f"\n== {title}", flush=True)
        try:
            print(part(), flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(title)
        torch.cuda.empty_cache()  # the benchmarks run in other processes
    sys.exit(f"\nFailed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
