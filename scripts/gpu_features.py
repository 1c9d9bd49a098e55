"""The parts of gpu_check.py that use the product as a user does, on tiny models and generated scenes.

A check returns what it measured, or raises with it. Each is given an empty folder.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.ops import box_convert, box_iou
from torchvision.transforms.v2.functional import to_dtype, to_image

import dino_extend
from benchmarks.families import write_random_model
from dino_extend.core.detections import Detections
from dino_extend.toy import DETECTOR, INPUT_SIDE, NEW_CLASS, OLD_CLASSES, TRAIN_YAML
from dino_extend.toy.scenes import SCENE_SIDE, write_scenes
from dino_extend.training.trainer import quiet_lightning

DEPTHS = ("decoder", "encoder", "backbone")
LABELLERS = ("Owlv2", "OwlViT", "GroundingDino")
CLEAR, FAINT = 0.5, 0.3  # scores: a clear detection on one side must be at least a faint one on the other
SAME_BOX = 0.9  # IoU


@dataclass(frozen=True)
class Effort:
    scenes: int = 32
    epochs: tuple[int, ...] = (1, 2)  # each further run resumes the one before
    workers: int = 2


REHEARSAL = Effort(scenes=2, epochs=(1,), workers=0)


def passed(summary: str, condition: object) -> str:
    if not condition:
        raise AssertionError(summary)
    return summary


def check_run(folder: Path, device: str, mode: str, effort: Effort, family: str | None = None) -> str:
    """`train` and `evaluate` as an RTX 2080 runs them, whatever this card is: in fp16, and recomputing.

    A depth as the `mode` stands for exact at that depth. `family` is one of transformers'.
    """
    old = DETECTOR
    if family:
        old = write_random_model(family, folder / "old")
    write_scenes(folder / "scenes/train", effort.scenes, seed=1, labelled=[NEW_CLASS])
    write_scenes(folder / "scenes/val", effort.scenes, seed=2)
    (spec := folder / "train.yaml").write_text(TRAIN_YAML)
    settings = [f"train.pretrained_model_path={old}", f"train.num_gpus={int(device == 'cuda')}"]
    settings += ["train.precision=fp16", "train.activation_checkpoint=true", f"dataset.workers={effort.workers}"]
    settings += [f"train.retention.mode={'exact' if mode in DEPTHS else mode}"]
    if mode in DEPTHS:
        settings.append(f"train.retention.branch_depth={mode}")
    if mode == "distill":  # replay brings in distillation and projected updates
        replay = write_scenes(folder / "scenes/replay", effort.scenes, seed=3)["image_dir"]
        settings.append(f"train.retention.replay_sources=[{{image_dir: {replay}}}]")
    if mode == "auto":  # so that the model resizes its input for the add-on
        settings.append(f"dataset.augmentation.test_random_resize={INPUT_SIDE * 3 // 4}")
    for epochs in effort.epochs:
        trained = dino_extend.train(spec, [*settings, f"train.num_epochs={epochs}"])
    validated, evaluated = trained.comparison.means()["mAP"], dino_extend.evaluate(spec, settings).mAP
    summary = f"{trained.mode}: mAP {validated:.3f} in training and {evaluated:.3f} from evaluate"
    passed(summary, abs(validated - evaluated) < 0.01 and (family or mode == "off" or evaluated > 0))
    if trained.mode != "exact":
        return summary
    cached = len(list(folder.glob("results/cache/features/*.safetensors")))
    is_same = _has_same_old_outputs(old, trained.add_on, device)
    summary += f"; {cached} cached features, identical old outputs: {is_same}"
    return passed(summary, is_same and (cached or trained.branch_depth == "backbone"))


@torch.no_grad()
def _has_same_old_outputs(old: Path, add_on: Path, device: str) -> bool:
    images = torch.randn(1, 3, INPUT_SIDE, INPUT_SIDE).to(device)
    before, after = (dino_extend.load(old, add_ons=files).to(device)(images) for files in ([], [add_on]))
    _, queries, classes = before.pred_logits.shape
    same_logits = torch.equal(before.pred_logits, after.pred_logits[:, :queries, :classes])
    return same_logits and torch.equal(before.pred_boxes, after.pred_boxes[:, :queries])


def check_add(folder: Path, device: str, effort: Effort, *, fast: bool) -> str:
    """`add` in fp16, with tiny random encoders. The add-on's best scores are then those that it has on the CPU."""
    from tests.encoders import write_encoders  # which needs pytest

    write_scenes(folder / "data/train", max(6, effort.scenes), seed=1, labelled=[NEW_CLASS])
    write_scenes(folder / "data/val", 5, seed=2)
    settings = [*write_encoders(folder), f"train.retention.cache_dir={folder / 'cache'}", "train.precision=fp16"]
    settings += [f"train.num_epochs={effort.epochs[-1]}", f"train.num_gpus={int(device == 'cuda')}"]
    added = dino_extend.add(DETECTOR, folder / "data", output=folder / "added", fast=fast, overrides=settings)
    images, best = _scenes(folder / "test"), []
    for each in ("cpu", device):
        found = dino_extend.load(added.weights).to(each).predict(images, 0, classes=[NEW_CLASS])
        best.append(np.array([one.scores.max(initial=0) for one in found]))
    gap, is_same = np.abs(best[0] - best[1]).max(), _has_same_old_outputs(DETECTOR, added.add_on, device)
    summary = f"{added.cost}\nScores within {gap:.1e} of the CPU's; identical old outputs: {is_same}"
    return passed(summary, is_same and gap < 0.02 and best[0].max() > 0)


def check_predict(folder: Path, device: str, *, half: bool = False, tiled: bool = False) -> str:
    """The detections are those of the CPU in fp32."""
    images, options = _scenes(folder), {}
    if tiled:
        row = np.hstack([np.asarray(image) for image in images[:2]])
        images, options = [row], {"tile_size": SCENE_SIDE, "nms_iou": 0.6}
    expected = dino_extend.load(DETECTOR).predict(images, FAINT, **options)
    return _agreement(dino_extend.load(DETECTOR).to(device).predict(images, FAINT, half=half, **options), expected)


def check_video(folder: Path, device: str) -> str:
    import av

    with av.open(str(source := folder / "scenes.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10, width=SCENE_SIDE, height=SCENE_SIDE)
        for frame in [*map(av.VideoFrame.from_image, _scenes(folder)), None]:
            container.mux(stream.encode(frame))
    model = dino_extend.load(DETECTOR)
    expected = list(model.predict_video(source, FAINT))
    found = list(model.to(device).predict_video(source, FAINT, batch_size=3, output=folder / "found.mp4"))
    lines = (folder / "found.jsonl").read_bytes().splitlines()
    return passed(f"{len(lines)} frames written; {_agreement(found, expected)}", len(lines) == len(expected))


def _scenes(folder: Path) -> list[Image.Image]:
    source = write_scenes(folder, 4, seed=2)
    return [Image.open(path).convert("RGB") for path in sorted(Path(source["image_dir"]).iterdir())]


def _agreement(found: Sequence[Detections], expected: Sequence[Detections]) -> str:
    matched = []
    for one, other in [*zip(found, expected, strict=True), *zip(expected, found, strict=True)]:
        clear = one.above(CLEAR)
        overlaps = box_iou(torch.from_numpy(clear.boxes), torch.from_numpy(other.boxes)).numpy()
        matched += ((overlaps > SAME_BOX) & (clear.labels[:, None] == other.labels)).any(1).tolist()
    return passed(f"{sum(matched)} of {len(matched)} clear detections agree with the CPU's", matched and all(matched))


def check_label(folder: Path, family: str | None = None) -> str:
    """With the demo's detector, or with a tiny random model of an open-vocabulary family."""
    model = DETECTOR
    if family:
        from tests.labelling.samples import write_model  # which needs pytest

        model = write_model(folder / "model", family)
    images = write_scenes(folder, 4, seed=2)["image_dir"]
    text, threshold = (["fox", "cat"], 0.01) if family else ([], None)
    made = dino_extend.label(images, text, model=model, threshold=threshold, output=folder / "labels.json")
    return passed(f"Boxes in {made.images} images: {made.boxes}", made.images == 4 and sum(made.boxes.values()))


class OwnModule(LightningModule):
    """A user's. Its loss only lowers the scores that `loss_mask` lets it, and too little to lose a class."""

    def __init__(self, start: Path) -> None:
        super().__init__()
        self.model = dino_extend.load(start)

    def forward(self, images: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        pixels = F.interpolate(torch.stack(list(images)), INPUT_SIDE, mode="bilinear", antialias=True)
        return self.model(self.model.preprocessing.normalise(255 * pixels))

    def detect(self, images: Sequence[Tensor]) -> list[dict[str, Tensor]]:
        found = zip(*self.model.select(self(images), 20), strict=True)
        return [{"scores": scores, "labels": labels, "boxes": boxes * SCENE_SIDE} for scores, labels, boxes in found]

    def training_step(self, batch: tuple[Sequence[Tensor], Sequence[dict[str, Tensor]]]) -> Tensor:
        (logits, boxes), targets = self(batch[0]), batch[1]
        corners, sizes = box_convert(boxes, "cxcywh", "xyxy") * SCENE_SIDE, [(SCENE_SIDE, SCENE_SIDE)] * len(targets)
        return (F.softplus(logits) * dino_extend.loss_mask(corners, targets, sizes, logits.shape[-1])).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def check_plugin(folder: Path, device: str) -> str:
    module = OwnModule(dino_extend.remap(DETECTOR, NEW_CLASS, output=folder / "start.pth").output).to(device)
    classes = module.model.classes
    train_set = _dataset(write_scenes(folder / "train", 4, seed=1, labelled=[NEW_CLASS]), classes)
    val_set = _dataset(write_scenes(folder / "val", 4, seed=2), classes)
    labelled = dino_extend.PseudoLabelDataset(train_set, module.detect, classes, NEW_CLASS)
    report = dino_extend.RetentionReport(val_set, module.detect, classes, NEW_CLASS, output_dir=folder)
    loader = DataLoader(labelled, batch_size=2, collate_fn=lambda items: tuple(zip(*items, strict=True)))
    with quiet_lightning():
        Trainer(
            accelerator=device,
            devices=1,
            precision="16-mixed" if device == "cuda" else "32-true",
            max_epochs=1,
            callbacks=[dino_extend.RetentionAveraging(), report],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, loader)
    added = sum(int(labelled[index][1]["model_labelled"].sum()) for index in range(len(labelled)))
    before, after = (report.comparison.means()[f"old_mAP_{when}"] for when in ("before", "after"))
    summary = f"{added} pseudo-labels; {' and '.join(OLD_CLASSES)}: mAP {before:.3f} before and {after:.3f} after"
    return passed(summary, added and before > 0.5 and abs(after - before) < 0.1)


def _dataset(source: dict[str, str], classes: Sequence[str]) -> list[tuple[Tensor, dict[str, Tensor]]]:
    coco, items = json.loads(Path(source["json_file"]).read_bytes()), []
    class_ids = {category["id"]: classes.index(category["name"]) for category in coco["categories"]}
    for image in coco["images"]:
        own = [box for box in coco["annotations"] if box["image_id"] == image["id"]]
        boxes = box_convert(torch.tensor([box["bbox"] for box in own]).view(-1, 4), "xywh", "xyxy")
        labels = torch.tensor([class_ids[box["category_id"]] for box in own], dtype=torch.long)
        pixels = to_dtype(to_image(Image.open(Path(source["image_dir"], image["file_name"]))), scale=True)
        items.append((pixels, {"boxes": boxes, "labels": labels}))
    return items
