"""Write the files in `94b5905/` with the code of that commit, the second release. They start from `9a38dab/`'s.

They record what users have on disk, so never write them again to make a test pass. To run this against the release:

    git worktree add ../release 94b5905
    cp -r tests/compatibility ../release/tests/
    cd ../release && OMP_NUM_THREADS=1 PYTHONPATH=scripts python -m tests.compatibility.write_94b5905
"""

import contextlib
import itertools
import shutil
import signal
import tempfile
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import save_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import dino_extend
from benchmarks.families import write_random_model
from tests.compatibility import release
from tests.compatibility.release import LATEST, SECOND_FILES
from tests.videos import make_video

WORK = Path(tempfile.gettempdir()) / "second-release-files"
STEPS_BEFORE_STOP = 6  # half-way through the second epoch
EXACT, DETR = "train.retention.mode=exact", "train.pretrained_model_path=detr_remap"
RUNS = {
    "decoder": [EXACT, "train.retention.branch_depth=decoder"],
    "dense": [EXACT, DETR],
    "distill": ["train.retention.mode=distill"],
}
KEPT = ("*.pth", "*.onnx", "*.json", "*.jsonl", "detr_remap/*", "stopped_*/train/*.*", "finished/train/*.*")
NARROW = {"d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 32, "encoder_ffn_dim": 32, "init_std": 0.2}


def train(name, *overrides):
    return dino_extend.train("train.yaml", [f"results_dir={name}", *overrides])


def train_until_stopped(name, overrides):
    steps = itertools.count(1)

    def press_ctrl_c(*_):
        if next(steps) == STEPS_BEFORE_STOP:
            signal.raise_signal(signal.SIGINT)

    with register_optimizer_step_post_hook(press_ctrl_c), contextlib.suppress(KeyboardInterrupt):
        train(name, *overrides)
    assert torch.load(f"{name}/{LATEST}")["global_step"] == STEPS_BEFORE_STOP
    Path(name, "train/dino_model_best.pth").unlink()  # to save space


def write_models():
    """Returns each model's file, by name."""
    backbone = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
    narrow = NARROW | {"backbone_config": backbone | {"layer_type": "basic", "out_indices": [4]}}
    dino_extend.remap(write_random_model("detr", Path("scratch/detr"), 96, **narrow), "triangle", output="detr_remap")
    runs = {f"exact_{depth}": [EXACT, f"train.retention.branch_depth={depth}"] for depth in ("encoder", "backbone")}
    runs["dense_backbone"] = [EXACT, DETR, "train.retention.branch_depth=backbone"]
    files = {name: shutil.copy(train(f"scratch/{name}", *runs[name]).weights, f"{name}.pth") for name in runs}

    files["exact_remap"] = dino_extend.remap("exact_encoder.pth", "wedge", output="exact_remap.pth").output
    second = ["train.pretrained_model_path=exact_remap.pth", "dataset.class_aliases.triangle=wedge", *RUNS["decoder"]]
    files["two_branches"] = shutil.copy(train("scratch/two", *second).weights, "two_branches.pth")

    for name, overrides in RUNS.items():
        train_until_stopped(f"stopped_{name}", overrides)
        files[f"unbroken_{name}"] = train(f"scratch/unbroken_{name}", *overrides).weights
    files["stopped_dense"] = f"stopped_dense/{LATEST}"
    files["finished"] = train("finished", *RUNS["decoder"], "train.num_epochs=2").weights
    Path("finished/train/dino_model_best.pth").unlink()
    shutil.copytree("finished", "scratch/longer")
    files["longer"] = train("scratch/longer", *RUNS["decoder"]).weights
    return files


def write_other_files():
    dino_extend.export("train.yaml", ["results_dir=scratch"], checkpoint="exact_encoder.pth", output="exact.onnx")
    dino_extend.label("data/val/images", model="distill.pth", output="labels.json", threshold=0.2)
    frames = [Image.open(path) for path in sorted(Path("data/val/images").iterdir())[:2]]
    list(dino_extend.load("distill.pth").predict_video(make_video("scratch/in.mp4", frames), 0.2, output="video.mp4"))


def main():
    with contextlib.chdir(release.unpack(WORK)):
        shutil.rmtree("finished")
        outputs = {name: release.outputs_of(path) for name, path in write_models().items()}
        write_other_files()
    for path in (path for pattern in KEPT for path in WORK.glob(pattern)):
        name = path.relative_to(WORK)
        if path.suffix in (".html", ".lock") or (len(name.parts) == 1 and (release.FILES / name).exists()):
            continue
        (copy := SECOND_FILES / name).parent.mkdir(parents=True, exist_ok=True)
        is_text = path.suffix in release.TEXT_SUFFIXES
        copy.write_bytes(
            path.read_bytes().replace(bytes(WORK), release.ROOT.encode()) if is_text else path.read_bytes()
        )
    tensors = {f"{name}.{part}": each.contiguous() for name, parts in outputs.items() for part, each in parts.items()}
    save_file(tensors, SECOND_FILES / "outputs.safetensors")
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
