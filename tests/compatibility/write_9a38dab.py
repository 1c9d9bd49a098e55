"""Write the files in `9a38dab/` with the code of that commit, the first release. It takes a few minutes.

They record what users have on disk, so never write them again to make a test pass. To run this against the release:

    git worktree add ../release 9a38dab
    cp -r tests/compatibility ../release/tests/
    cd ../release && OMP_NUM_THREADS=1 python -m tests.compatibility.write_9a38dab
"""

import contextlib
import itertools
import json
import random
import re
import shutil
import signal
import tempfile
from pathlib import Path

import torch
import yaml
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import dino_extend
from tests.compatibility import release
from tests.compatibility.program import REPORTS, Program
from tests.compatibility.release import CLASSES, FILES, LATEST

WORK = Path(tempfile.gettempdir()) / "release-files"
SIDE = 96
COLOURS = {"circle": (230, 60, 50), "square": (60, 220, 70), "triangle": (70, 90, 240)}
STEPS_BEFORE_STOP = 6  # half-way through the second epoch
NOT_KEPT = ("logs", "*.html", "*.lock", "__pycache__", "scratch")

# It names no retention mode, which in the release meant `distill`.
SPEC = f"""\
results_dir: results
model:
  dn_number: 1
dataset:
  train_data_sources:
    - {{image_dir: data/train/images, json_file: data/train/annotations.json}}
  val_data_sources:
    - {{image_dir: data/val/images, json_file: data/val/annotations.json}}
  batch_size: 2
  workers: 0
  augmentation:
    scales: [{SIDE}]
    train_random_resize: [{SIDE}]
    train_random_crop_min: 80
    test_random_resize: {SIDE}
train:
  pretrained_model_path: remap.pth
  num_epochs: 3
  num_gpus: 0
  keep_checkpoints: 0
  precision: fp32
  early_stopping: {{patience: 5}}
tune:
  num_trials: 2
  max_drop: 100
  space:
    train.optim.lr: [0.0002, 0.0001, 0.0004]
"""

# The keys that `dino-extend spec` does not print: those inside lists and mappings, and TAO's that have no effect.
RARE_KEYS = """\
model_name: dino
encryption_key: key
wandb: {enable: false}
clearml: {project: dino}
distill: {teacher: {backbone: fan_small}}
quantize: {backend: torchao}
model:
  clip_max_norm: 0.1
  loss_types: [labels, boxes]
  backbone_names: [backbone.0]
  linear_proj_names: [reference_points]
  distillation_loss_coef: 1.0
  precise_msda: false
  pre_norm: false
  two_stage_type: standard
  decoder_sa_type: sa
  embed_init_tgt: true
  fix_refpoints_hw: -1
  dilation: false
dataset:
  train_data_sources:
    - {image_dir: a, json_file: a.json, format: coco, labelled_classes: [circle], incomplete_classes: [square]}
    - {image_dir: b, label_dir: b, format: yolo, class_names: [circle]}
    - {image_dir: c, label_dir: c, format: voc}
    - {image_dir: d, label_dir: d, format: kitti}
  val_data_sources: {fiftyone: shapes, label_field: boxes, saved_view: checked, tags: [val]}
  test_data_sources: {fiftyone: shapes, stages: "[]"}
  infer_data_sources: {image_dir: [a, b], classmap: classmap.txt}
  class_aliases: {ring: circle}
  train_sampler: default_sampler
  dataset_type: serialized
  contiguous_labels: false
  quant_calibration_data_sources: {image_dir: a}
  augmentation:
    transforms: [{_target_: torchvision.transforms.v2.RandomGrayscale, p: 0.5}]
    fixed_padding: true
    pad_size_divisor: 32
train:
  distributed_strategy: ddp
  checkpointer: {monitor: val_mAP}
  loggers: [{_target_: pytorch_lightning.loggers.CSVLogger, save_dir: logs}]
  callbacks: [{_target_: pytorch_lightning.callbacks.LearningRateMonitor}]
  optim: {optimizer: SGD, lr_scheduler: StepLR, monitor_name: val_loss, lr_linear_proj_mult: 0.1, layer_decay_rate: 0.6}
  retention: {mode: "off", replay_sources: [{image_dir: a}], thresholds: {circle: 0.3}}
tune:
  space:
    train.optim.lr: {low: 0.0001, high: 0.001, log: true}
    dataset.batch_size: {low: 2, high: 8, step: 2, integer: true}
evaluate: {num_gpus: 1, num_nodes: 1}
inference: {num_gpus: 1, num_nodes: 1, is_internal: false, color_map: {circle: green}}
export: {gpu_id: 0, verbose: false, serialize_nvdsinfer: false}
gen_trt_engine:
  input_channel: 3
  input_width: 960
  input_height: 544
  opset_version: 17
  tensorrt:
    layers_precision: []
    calibration: {cal_image_dir: [a], cal_cache_file: cal.bin, cal_batch_size: 1, cal_batches: 1}
"""

FACTORY = '''\
"""The backbone of factory.pth."""

from torch import nn


class Backbone(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stages = nn.ModuleList([nn.Conv2d(3, width, 8, 8), *(nn.Conv2d(width, width, 2, 2) for _ in range(2))])

    def forward(self, images):
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]).tanh())
        return maps[1:]
'''


def write_data(folder, count, seed, labelled):
    """Images with one shape of each class, and boxes for the `labelled` ones."""
    rng, images, boxes = random.Random(seed), [], []
    (folder / "images").mkdir(parents=True)
    for number in range(1, count + 1):
        image = Image.new("RGB", (SIDE, SIDE), tuple(rng.randrange(60) for _ in range(3)))
        pen = ImageDraw.Draw(image)
        for (name, colour), cell in zip(COLOURS.items(), rng.sample(range(4), 3), strict=True):
            side = rng.randint(26, 42)
            left, top = (SIDE // 2 * place + rng.randint(1, SIDE // 2 - side - 1) for place in divmod(cell, 2))
            right, bottom = left + side - 1, top + side - 1
            if name == "triangle":
                pen.polygon([(left, bottom), (right, bottom), (left + side // 2, top)], colour)
            else:
                (pen.ellipse if name == "circle" else pen.rectangle)((left, top, right, bottom), colour)
            if name in labelled:
                box = {"image_id": number, "category_id": labelled.index(name) + 1, "bbox": [left, top, side, side]}
                boxes.append({"id": len(boxes) + 1, **box, "area": side**2, "iscrowd": 0})
        image.save(folder / "images" / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": SIDE, "height": SIDE})
    categories = [{"id": number, "name": name} for number, name in enumerate(labelled, 1)]
    coco = {"categories": categories, "images": images, "annotations": boxes}
    (folder / "annotations.json").write_text(json.dumps(coco) + "\n")
    return {"image_dir": str(folder / "images"), "json_file": str(folder / "annotations.json")}


def write_narrow_detector(path):
    """A spec can name only large FAN backbones, so this cuts the demo's detector down to a fifth of its weights."""
    contents = torch.load(Path(dino_extend.__file__).with_name("toy") / "detector.pth")

    def narrowed(key, size):
        if "backbone" in key or "input_proj" in key:
            if size % 24 == 0:
                return size // 3
            if "backbone" in key:
                return size
        return size // 2 if size >= 64 else size

    contents["state_dict"] = {
        key: tensor[tuple(slice(narrowed(key, size)) for size in tensor.shape)].clone()
        for key, tensor in contents["state_dict"].items()
    }
    contents["dino_extend"]["settings"]["num_heads"] = 2
    torch.save(contents, path)
    return path


def train_teacher():
    """A detector of circles and squares. Unlike a random one's, its proposals do not tie, so other CPUs agree."""
    folder = WORK / "scratch/teacher"
    source = write_data(folder, 800, 0, ["circle", "square"])
    renames = {"circle": "BG", "square": "circle"}
    start = dino_extend.remap(write_narrow_detector(folder / "narrow.pth"), "square", rename_class=renames).output
    rates = {"lr": 2e-3, "lr_backbone": 2e-3, "lr_scheduler": "Cosine"}
    spec = yaml.safe_load(SPEC) | {"results_dir": folder}
    spec["dataset"] |= {"train_data_sources": [source], "val_data_sources": [], "batch_size": 8}
    spec["train"] |= {"pretrained_model_path": start, "num_epochs": 8, "early_stopping": {}, "optim": rates}
    return dino_extend.train(spec, ["train.retention.mode=off"]).checkpoint


def train(name, *overrides):
    return dino_extend.train("train.yaml", [f"results_dir={name}", *overrides])


def train_until_stopped():
    steps = itertools.count(1)

    def press_ctrl_c(*_):
        if next(steps) == STEPS_BEFORE_STOP:
            signal.raise_signal(signal.SIGINT)

    with register_optimizer_step_post_hook(press_ctrl_c), contextlib.suppress(KeyboardInterrupt):
        train("stopped")
    assert torch.load(f"stopped/{LATEST}")["global_step"] == STEPS_BEFORE_STOP


def write_models():
    """Returns the outputs of each model, and of each run as the release would take it further."""
    longer = "num_epochs=20 early_stopping.patience=null optim.lr=1e-3 optim.lr_backbone=1e-3"
    shutil.copy(train("scratch/distill", *(f"train.{each}" for each in longer.split())).best_checkpoint, "distill.pth")
    shutil.copy(train("scratch/exact", "train.retention.mode=exact").best_checkpoint, "exact.pth")
    Path("backbone.py").write_text(FACTORY)
    sizes = "hidden_dim=32 nheads=2 dim_feedforward=16 enc_layers=1 dec_layers=1 num_queries=10 backbone_args.width=4"
    factory = [f"model.{each}" for each in (*sizes.split(), "backbone=backbone.py:Backbone")]
    shutil.copy(train("scratch/factory", "train.pretrained_model_path=null", *factory).best_checkpoint, "factory.pth")

    train_until_stopped()
    train("finished", "train.num_epochs=2")
    shutil.copytree("finished", "scratch/longer")
    checkpoints = {name: f"{name}.pth" for name in ("remap", "distill", "exact")} | {
        "finished": f"finished/{LATEST}",
        "unbroken": train("scratch/unbroken").checkpoint,
        "longer": train("scratch/longer").checkpoint,
    }
    outputs = {name: release.outputs_of(path) for name, path in checkpoints.items()}
    outputs["factory"] = release.outputs_of("factory.pth", backbone="backbone.py:Backbone")
    Path("stopped/train/dino_model_best.pth").unlink()  # to save space; the finished run has one
    return {f"{name}.{part}": tensor.contiguous() for name, parts in outputs.items() for part, tensor in parts.items()}


def write_refitted_run():
    """A run long enough for the refit to change its head."""
    settings = "early_stopping.patience=null validation_interval=20 optim.lr=1e-3 optim.lr_backbone=1e-3"
    overrides = [f"train.{each}" for each in settings.split()]
    train("refitted", *overrides, "train.num_epochs=20")
    Path("refitted/train/dino_model_best.pth").unlink()  # to save space


def write_study():
    """Returns its trials, and the one that the release would run next."""
    changes = ["train.num_epochs=1"]
    dino_extend.tune("train.yaml", [*changes, "tune.results_dir=study"])
    shutil.copytree("study", "scratch/study")
    trials = dino_extend.tune("train.yaml", [*changes, "tune.results_dir=scratch/study", "tune.num_trials=3"]).trials
    return [{"status": each.status, "values": each.values, **vars(each.figures)} for each in trials]


def write_specs():
    """Returns every value of each stored spec."""
    Path("rare_keys.yaml").write_text(RARE_KEYS)
    Path("every_key.yaml").write_text(dino_extend.spec_text("train.yaml", ["train.retention.mode=distill"]))
    Path("starter.yaml").write_text(dino_extend.spec_text())
    dino_extend.init("remap.pth", "data", output="init.yaml")
    names = ["train", "every_key", "rare_keys", "starter", "init", "stopped/train/experiment", "study/best"]
    values = {}
    for name in names:
        spec = dino_extend.load_spec(f"{name}.yaml")
        values[f"{name}.yaml"] = release.flatten(spec.model_dump(mode="json", exclude_unset=name != "every_key"))
    values["defaults"] = release.flatten(dino_extend.load_spec({}).model_dump(mode="json"))
    return values


def cli_flags():
    """For each command, its flags and whether each takes a value."""
    commands = re.findall(r"^  (\w+) ", release.run_cli("--help")[1].partition("Commands:")[2], re.MULTILINE)
    flags = {}
    for command in commands:
        options = release.run_cli(command, "--help")[1].partition("Options:")[2]
        found = re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)( \S)?", options, re.MULTILINE)
        flags[command] = {flag: bool(value) for names, value in found for flag in names.split(", ")}
    return flags


def store():
    shutil.rmtree(FILES, ignore_errors=True)
    shutil.copytree(WORK, FILES, ignore=shutil.ignore_patterns(*NOT_KEPT))
    for path in FILES.rglob("*"):
        if path.suffix in release.TEXT_SUFFIXES:
            path.write_text(path.read_text().replace(str(WORK), release.ROOT))


def write_expected(name, value):
    text = json.dumps(value, indent=1)
    text = re.sub(r"\[\s+([^\[\]{}]{0,90}?)\s+\]", lambda found: f"[{' '.join(found[1].split())}]", text)
    (FILES / "expected" / f"{name}.json").write_text(text.replace(str(WORK), release.ROOT) + "\n")


def main():
    WORK.mkdir()
    with contextlib.chdir(WORK):
        write_data(WORK / "data/train", 8, 1, ["circle", "triangle"])
        write_data(WORK / "data/val", 4, 2, CLASSES[1:])
        shutil.copytree("data", FILES / "data", dirs_exist_ok=True)
        Path("train.yaml").write_text(SPEC)
        dino_extend.remap(train_teacher(), "triangle", output="remap.pth")
        outputs, trials, specs = write_models(), write_study(), write_specs()
        write_refitted_run()
        dino_extend.export(
            "train.yaml", ["results_dir=scratch"], checkpoint="distill.pth", output="export/distill.onnx"
        )
        store()

        (FILES / "expected").mkdir()
        save_file(outputs, FILES / "expected/outputs.safetensors")
        write_expected("trials", trials)
        write_expected("specs", specs)
        write_expected("flags", cli_flags())
        functions = {name: getattr(dino_extend, name) for name in dino_extend.__all__ if name != "DinoExtendError"}
        write_expected("signatures", {name: release.parameters_of(each) for name, each in functions.items()})
        program = Program(release.unpack(WORK / "scratch/program"))
        write_expected("keys", {name: sorted(release.key_paths(read(program))) for name, (_, read) in REPORTS.items()})
        write_expected("scores", release.read_json(program.evaluated.results_file))
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
