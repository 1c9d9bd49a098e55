"""The speed and memory targets of gpu_check.py. A check returns its measurements, or raises with them."""

import gc
import json
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from pytorch_lightning import Callback, Trainer

import dino_extend
from benchmarks import attention, step
from benchmarks.peer import cuda_op_loads
from benchmarks.step import Workload
from dino_extend.checkpoint.detector import checkpoint_of
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import save_checkpoint
from dino_extend.models.dino import loss
from dino_extend.models.dino.detector import Dino

OVER_ORIGINAL_OP, OVER_GRID_SAMPLE, OVER_TAO = 1.3, 4.0, 2.0
MAX_GIGABYTES = 7.0  # leaves an 8 GB card room for its driver and a desktop
LARGEST_IMAGE = (1333, 800)
CLASSES = ["BG", "Person", "Face", "Bag", "Baseball bat"]
STEPS = 9  # the tenth would be logged, which reads the losses
WARM_UP_STEPS = 2
WAIT_WARNING = "called a synchronizing CUDA operation"


def judged(summary: str, *, met: bool, target: str) -> str:
    if not met:
        raise AssertionError(f"{summary}\nMissed: {target}")
    return f"{summary}\nMet: {target}"


def check_attention(peer: Path | None) -> str:
    peer = peer if peer and cuda_op_loads(peer) else None
    result, minimum = attention.benchmark("cuda", peer=peer), OVER_ORIGINAL_OP if peer else OVER_GRID_SAMPLE
    return judged(str(result), met=result.speedup >= minimum, target=f"{minimum}x {result.their_name}")


def check_step(workload: Workload, peer: Path) -> str:
    result = step.benchmark(workload, peer)
    ours, theirs = result.metrics[step.STEP]
    form = "its CUDA op" if cuda_op_loads(peer) else "grid_sample, as its CUDA op does not load"
    return judged(str(result), met=theirs / ours >= OVER_TAO, target=f"{OVER_TAO}x TAO's step in fp32, on {form}")


def check_small_card(workload: Workload) -> str:
    """A real run as an RTX 2080 would make it. Only the matcher may wait for the GPU."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with warnings.catch_warnings(record=True) as caught:
        train_on_noise(replace(workload, size=LARGEST_IMAGE))
    waits = {(wait.filename, wait.lineno) for wait in caught if WAIT_WARNING in str(wait.message)}
    gigabytes = torch.cuda.max_memory_reserved() / 1e9
    summary = "\n".join(
        [f"Peak memory: {gigabytes:.2f} GB", *(f"Waits at {file}:{line}" for file, line in sorted(waits))]
    )
    met = gigabytes <= MAX_GIGABYTES and {file for file, _ in waits} == {loss.__file__}
    return judged(summary, met=met, target=f"batch 2 at {LARGEST_IMAGE} in {MAX_GIGABYTES} GB, and no other wait")


class WaitWatch(Callback):
    """Has PyTorch warn wherever the host waits for the GPU, between the warm-up and the last step."""

    def on_train_batch_start(self, trainer: Trainer, _: object, __: object, batch_index: int) -> None:
        if trainer.strategy.root_device.type == "cuda":
            warnings.filterwarnings("always", WAIT_WARNING)  # `train` would hide those from Lightning's own code
            torch.cuda.set_sync_debug_mode("warn" if WARM_UP_STEPS <= batch_index < STEPS - 1 else "default")


def train_on_noise(workload: Workload) -> str:
    """`train` in fp16 with activation checkpointing, at batch 2, on images of the workload's size."""
    (width, height), old = workload.size, CLASSES[:-1]
    with tempfile.TemporaryDirectory() as name:
        folder, start = Path(name), Path(name) / "start.pth"
        save_checkpoint(checkpoint_of(Dino(workload.architecture, old), None, Metadata(tuple(old))), start)
        sizes = {"scales": [height], "random_resize_max_size": width, "test_random_resize": height}
        spec = {
            "results_dir": folder,
            "dataset": {
                "train_data_sources": [write_noise(folder, workload.size)],
                "batch_size": 2,
                "augmentation": sizes,
            },
            "train": {
                "pretrained_model_path": dino_extend.remap(start, CLASSES[-1]).output,
                "num_epochs": 1,
                "retention": {"mode": "distill"},  # the mode that needs the most memory
                "num_gpus": int(workload.device == "cuda"),
                "precision": "fp16",
                "activation_checkpoint": True,
                "callbacks": [{"_target_": f"{__name__}.WaitWatch"}],
            },
        }
        return f"Trained {dino_extend.train(spec).checkpoint.name}"


def write_noise(folder: Path, size: tuple[int, int]) -> dict[str, Path]:
    """A data source with a box of every class in each image. The heights differ a little, so batches are padded."""
    width, height = size
    images, boxes = [], []
    for number in range(2 * STEPS):
        image = {"id": number, "file_name": f"{number}.png", "width": width, "height": height - number % 3}
        Image.effect_noise((width, image["height"]), 64).save(folder / image["file_name"])
        images.append(image)
        for class_id in range(1, len(CLASSES)):
            box = [class_id * width // 6, height // 4, width // 8, height // 2]
            boxes.append({"id": len(boxes), "image_id": number, "category_id": class_id, "bbox": box})
    categories = [{"id": class_id, "name": name} for class_id, name in enumerate(CLASSES) if class_id]
    (folder / "labels.json").write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    return {"image_dir": folder, "json_file": folder / "labels.json"}
