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
    processor: dict[str, Any] = field(default_factory=dict, hash=False)  # where its defaults are not DETR's


_RT_DETR: dict[str, Any] = {
    "takes_padding": False,
    "processor": {"size": {"height": 640, "width": 640}, "do_normalize": False},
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
        processor={"antialias": False},
    ),
}


@dataclass(frozen=True)
class TransformersArchitecture:
    config: dict[str, Any] = field(hash=False)  # config.json, without what depends on the classes
    num_classes: int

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
            "scores": 'a softmax, with "no object"' if self.family.softmax else "a sigmoid for each class",
        }
        return {label: fact for label, fact in facts.items() if fact}
