"""`dino-extend demo`: the whole job, on a tiny detector and generated scenes."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from dino_extend.commands.train import train
from dino_extend.core.display import Displayed, Figure, logger
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import atomic_write, write_json, write_text
from dino_extend.core.progress import working
from dino_extend.evaluation.comparison import Comparison
from dino_extend.evaluation.report import gains_and_losses
from dino_extend.toy import DETECTOR, NEW_CLASS, TRAIN_YAML
from dino_extend.toy.scenes import write_scenes, write_sheet

MARKER = ".dino-extend-demo.json"
TRAIN_SCENES = 320
VAL_SCENES = 60


@dataclass(frozen=True)
class DemoResult(Displayed):
    checkpoint: Path
    comparison: Comparison
    images: Path
    report: Path
    spec: Path
    weights: Path | None = None  # those of `checkpoint`, without the training state

    def _paragraphs(self) -> list[object]:
        return [
            self.comparison,
            "Triangles are the new class. Squares were in the training images, but had no boxes.",
            f"Images: {self.images}\nReport: {self.report}\nWeights: {self.weights or self.checkpoint}\n"
            f"To repeat this by hand, see the top of {self.spec}",
        ]

    def _figures(self) -> list[Figure]:
        return gains_and_losses(self.comparison)


@working("Preparing the demo")
def demo(output_dir: str | Path = "demo-results") -> DemoResult:
    """Teach triangles to a tiny detector of circles and squares. Needs no download and no GPU.

    Args:
        output_dir: A new or empty folder, or an earlier demo's. It ends up as a worked example to run by hand.

    Returns:
        The before-and-after `.comparison`, and the paths `.images`, `.report`, `.weights`, `.checkpoint` and `.spec`.
    """
    folder = Path(output_dir).expanduser().absolute()
    _claim(folder)
    logger.info("Drawing scenes in %s. Those for training are labelled for circles and triangles only.", folder)
    write_scenes(folder / "scenes/train", TRAIN_SCENES, seed=1, labelled=["circle", NEW_CLASS])
    write_scenes(folder / "scenes/val", VAL_SCENES, seed=2)
    detector, spec = folder / DETECTOR.name, folder / "train.yaml"
    with atomic_write(detector) as file:
        file.write(DETECTOR.read_bytes())
    write_text(spec, TRAIN_YAML)

    logger.info("\n$ dino-extend train -e %s", spec.name)
    trained = train(spec)
    assert trained.checkpoint and trained.comparison and trained.report
    images = write_sheet(trained.comparison, folder / "before_after.png")
    return DemoResult(trained.checkpoint, trained.comparison, images, trained.report, spec, trained.weights)


def _claim(folder: Path) -> None:
    """Mark the folder as a demo's, and remove what `train` would resume."""
    try:
        if folder.exists() and not (folder / MARKER).is_file() and any(folder.iterdir()):
            raise DinoExtendError(f"{folder} holds files that are not a demo's. Choose a new or empty folder with -o.")
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / "results/train").exists():
            shutil.rmtree(folder / "results/train")
    except OSError as error:
        raise DinoExtendError(
            f"Cannot use {folder} for the demo: {error.strerror or error}. Choose a new or empty folder with -o."
        ) from error
    write_json(folder / MARKER, {"format_version": 1})
