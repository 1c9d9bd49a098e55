"""What the adapter must know of each of transformers' detector families. None of this imports that library."""

from dataclasses import dataclass, field
from typing import Any

# The modules with a row for each class, under the same names in a file and in a model.
CLASS_HEADS = r"class_labels_classifier|class_embed(\.\d+)?"
PROPOSAL_HEADS = r"enc_score_head|enc_out_class_embed\.\d+"
LABEL_TABLE = "denoising_class_embed"


@dataclass(frozen=True)
class Family:
    title: str
    model_class: str
    backbone: str = "model.backbone.model"
    softmax: bool = False  # with "no object" as the last class
    fixed_queries: bool = False  # learnt, and not chosen for each image: a query then keeps its object under training
    takes_padding: bool = True  # otherwise a batch's images are stretched to one size
    reads_mask: bool = True  # otherwise it takes padding for part of the image, and its boxes span that too
    processor: str = "Detr"  # the type of its image processor, for a folder that names none


_RT_DETR: dict[str, Any] = {
    "takes_padding": False,
    "reads_mask": False,
    "processor": "RTDetr",
}
FAMILIES = {
    "detr": Family("DETR", "DetrForObjectDetection", softmax=True, fixed_queries=True),
    "conditional_detr": Family("Conditional DETR", "ConditionalDetrForObjectDetection", fixed_queries=True),
    "deformable_detr": Family("Deformable DETR", "DeformableDetrForObjectDetection"),
    "rt_detr": Family("RT-DETR", "RTDetrForObjectDetection", **_RT_DETR),
    "rt_detr_v2": Family("RT-DETRv2", "RTDetrV2ForObjectDetection", **_RT_DETR),
    "d_fine": Family("D-FINE", "DFineForObjectDetection", **_RT_DETR),
    "rf_detr": Family(
        "RF-DETR",
        "RfDetrForObjectDetection",
        backbone="model.backbone.backbone",
        takes_padding=False,
        processor="RfDetr",
    ),
}


@dataclass(frozen=True)
class TransformersArchitecture:
    config: dict[str, Any] = field(hash=False)  # config.json, without what depends on the classes
    num_classes: int
    pad_to: tuple[int, int] | None = None  # (width, height), from the image processor

    @property
    def family(self) -> Family:
        return FAMILIES[self.config["model_type"]]

    @property
    def num_queries(self) -> int:
        key = "two_stage_num_proposals" if self.config.get("two_stage") else "num_queries"
        return self.config.get(key, 100 if self.family.softmax else 300)

    @property
    def backbone_name(self) -> str:
        backbone = self.config.get("backbone_config") or {}
        return str(backbone.get("backbone") or backbone.get("model_type") or self.config.get("backbone") or "default")

    def summary(self) -> dict[str, str]:
        parts = [part for part in ("encoder", "decoder") if f"{part}_layers" in self.config]
        facts = {
            "backbone": self.backbone_name,
            "layers": ", ".join(f"{self.config[f'{part}_layers']} {part}" for part in parts),
            "width": str(self.config.get("d_model", "")),
            "queries": str(self.num_queries),
            "padding": "to {} x {}".format(*self.pad_to) if self.pad_to else "",
            "scores": 'a softmax, with "no object"' if self.family.softmax else "a sigmoid for each class",
        }
        return {label: fact for label, fact in facts.items() if fact}
