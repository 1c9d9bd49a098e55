"""Everything that only a GPU can show, in one go. It needs no network and no data.

    python scripts/gpu_check.py [--peer PATH/peer.py]

It checks the Triton kernels, trains in each precision, runs `train`, `evaluate` and the demo, and prints benchmarks.
It holds speed, memory and waits for the GPU to the targets in gpu_targets.py; the step's target needs `--peer`.
With the tensorrt package, it also exports the demo's detector, builds engines from it and verifies them.
A part that fails does not stop the others; the exit status is 1 if any did. `--device cpu --small` tries the script.
"""

import argparse
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import bench_attention
import bench_step
import gpu_targets
import torch
from bench_step import DTYPES, Workload

import dino_extend
from dino_extend.models.architecture import Architecture, FanConfig
from dino_extend.ops import TOLERANCES, backend_name, check_kernel
from dino_extend.toy import DETECTOR, NEW_CLASS, TRAIN_YAML
from dino_extend.toy.scenes import write_scenes
from dino_extend.training.hardware import choose_precision

TRAINING_STEPS = 12  # fp16's loss scaler may skip the first few
SCENES = 4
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
    ours = bench_step.Ours(workload)
    losses = torch.stack([ours.step() for _ in range(TRAINING_STEPS)])
    summary = f"loss {losses[0]:.2f} -> {losses[-1]:.2f} in {TRAINING_STEPS} steps"
    if not (losses.isfinite().all() and losses[-1] < losses[0]):
        raise AssertionError(summary)
    return summary


def check_commands(device: str, mode: str) -> str:
    """What an 8 GB card of capability 7.5 runs, whatever this one is: Lightning in fp16, recomputing, and resumed."""
    settings = [f"train.retention.mode={mode}", f"train.num_gpus={int(device == 'cuda')}", "dataset.workers=2"]
    settings += ["train.precision=fp16", "train.activation_checkpoint=true"]
    with tempfile.TemporaryDirectory() as name:
        folder, spec = Path(name), Path(name) / "train.yaml"
        write_scenes(folder / "scenes/train", SCENES, seed=1, labelled=["circle", NEW_CLASS])
        write_scenes(folder / "scenes/val", SCENES, seed=2)
        dino_extend.remap(DETECTOR, NEW_CLASS, output=folder / f"{DETECTOR.stem}_add_{NEW_CLASS}.pth")
        spec.write_text(TRAIN_YAML)
        for epochs in (1, 2):
            trained = dino_extend.train(spec, [*settings, f"train.num_epochs={epochs}"])
        validated, evaluated = trained.comparison.means()["mAP"], dino_extend.evaluate(spec).mAP
    summary = f"mAP {validated:.3f} in training and {evaluated:.3f} from evaluate"
    if not (evaluated > 0 and abs(validated - evaluated) < 0.01):
        raise AssertionError(summary)
    return summary


def check_engine(device: str, *, plugin: bool, fp16: bool) -> str:
    if lacking := [name for name in ("onnx", "onnxruntime", "tensorrt") if find_spec(name) is None]:
        return f"Skipped: {', '.join(lacking)} is not installed."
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
    shapes = [(8, 12), (4, 6)] if small else bench_attention.LEVEL_SHAPES
    fastest = choose_precision("auto", torch.device(device))
    parts: dict[str, Callable[[], object]] = {"Kernels": partial(check_kernels, device)}
    for precision in dict.fromkeys(["fp32", "fp16", fastest]):
        parts[f"Training in {precision}"] = partial(
            check_training, replace(workload, precision=precision, recompute=True)
        )
        parts[f"Attention in {precision}"] = partial(bench_attention.benchmark, device, DTYPES[precision], 7, shapes)
    for precision in dict.fromkeys(["fp32", fastest]):
        parts[f"Step in {precision}"] = partial(bench_step.benchmark, replace(workload, precision=precision))
    for mode in ("distill", "exact"):
        parts[f"train and evaluate, {mode}"] = partial(check_commands, device, mode)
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
    parser.add_argument("--peer", type=Path, help="as for bench_step.py")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU. To try this script without one, pass --device cpu --small.")
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if args.device == 'cuda' else 'the CPU'}")
    failed = []
    for title, part in plan(args.device, args.small, args.peer).items():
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
