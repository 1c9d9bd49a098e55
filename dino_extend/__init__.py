"""Class-incremental object detection: add classes to a trained DINO detector without catastrophic forgetting."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dino_extend.core.allocator import tune_allocator
from dino_extend.core.errors import DinoExtendError

if TYPE_CHECKING:
    from dino_extend.commands.add import add
    from dino_extend.commands.combine import combine
    from dino_extend.commands.compare import compare
    from dino_extend.commands.demo import demo
    from dino_extend.commands.evaluate import evaluate
    from dino_extend.commands.export import export
    from dino_extend.commands.inference import inference
    from dino_extend.commands.init import init, spec_text
    from dino_extend.commands.inspect import inspect
    from dino_extend.commands.label import label
    from dino_extend.commands.load import load
    from dino_extend.commands.preview import preview
    from dino_extend.commands.remap import remap
    from dino_extend.commands.review import review
    from dino_extend.commands.share import share
    from dino_extend.commands.train import train
    from dino_extend.commands.tune import tune
    from dino_extend.commands.validate import validate
    from dino_extend.commands.verify import gen_trt_engine, verify
    from dino_extend.commands.view import export_coco, view
    from dino_extend.fiftyone_bridge.open_images import fetch_open_images
    from dino_extend.plugin.callbacks import RetentionAveraging, RetentionReport
    from dino_extend.plugin.functions import wrap
    from dino_extend.plugin.targets import PseudoLabelDataset, loss_mask
    from dino_extend.spec import load_spec
    from dino_extend.training.data_module import DinoDataModule
    from dino_extend.training.module import DinoModule

__all__ = [
    "DinoDataModule",
    "DinoExtendError",
    "DinoModule",
    "PseudoLabelDataset",
    "RetentionAveraging",
    "RetentionReport",
    "add",
    "combine",
    "compare",
    "demo",
    "evaluate",
    "export",
    "export_coco",
    "fetch_open_images",
    "gen_trt_engine",
    "inference",
    "init",
    "inspect",
    "label",
    "load",
    "load_spec",
    "loss_mask",
    "preview",
    "remap",
    "review",
    "share",
    "spec_text",
    "train",
    "tune",
    "validate",
    "verify",
    "view",
    "wrap",
]

_MODULES = {
    "DinoDataModule": "training.data_module",
    "DinoModule": "training.module",
    "PseudoLabelDataset": "plugin.targets",
    "loss_mask": "plugin.targets",
    "wrap": "plugin.functions",
    "RetentionAveraging": "plugin.callbacks",
    "RetentionReport": "plugin.callbacks",
    "fetch_open_images": "fiftyone_bridge.open_images",
    "load_spec": "spec",
    "spec_text": "commands.init",
    "gen_trt_engine": "commands.verify",
    "export_coco": "commands.view",
}


def __getattr__(name: str) -> Any:
    # Imported on first use: PyTorch takes seconds to load, and `--help` needs none of it.
    if name not in __all__:
        raise AttributeError(f"module 'dino_extend' has no attribute {name!r}")
    tune_allocator()  # before Lightning is imported, which makes a tensor
    return getattr(import_module(f"dino_extend.{_MODULES.get(name, f'commands.{name}')}"), name)


def __dir__() -> list[str]:
    return __all__
