"""MMDetection 3's DINO."""

import re
from itertools import cycle, islice
from pathlib import Path
from types import MappingProxyType

from dino_extend.checkpoint.layouts.base import Extras, Layout, Role, Tensors, entries
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.core.classes import display_names


class MMDetection(Layout):
    name = "mmdetection"
    title = "MMDetection DINO"
    marker = "dn_query_generator.label_embedding.weight"
    head = "bbox_head.cls_branches.0.weight"
    queries = "query_embedding.weight"
    class_tensors = MappingProxyType(
        {
            r"bbox_head\.cls_branches\.6\.(weight|bias)": Role.PROPOSAL_HEAD,
            r"bbox_head\.cls_branches\.\d+\.(weight|bias)": Role.HEAD,
            r"dn_query_generator\.label_embedding\.weight": Role.LABEL_TABLE,
        }
    )

    def stored_names(self, extras: Extras) -> list[str] | None:
        places = ("meta.dataset_meta.classes", "meta.classes")  # older releases write CLASSES
        found = {path.lower(): value for path, value in entries(extras) if path.lower() in places and value}
        names = next((found[place] for place in places if place in found), None)
        # ("cat") without its comma is a common slip in configs with one class.
        return [names] if isinstance(names, str) else [str(name) for name in names] if names else None

    def updated_extras(self, extras: Extras, tensors: Tensors, prefix: str, metadata: Metadata) -> Extras:
        extras = super().updated_extras(extras, tensors, prefix, metadata)
        names = tuple(display_names(metadata.classes))
        meta = {key: value for key, value in (extras.get("meta") or {}).items() if key != "CLASSES"}
        dataset = {key.lower(): value for key, value in (meta.get("dataset_meta") or {}).items()}
        if isinstance(dataset.get("palette"), list | tuple):  # the visualiser needs a colour for each class
            dataset["palette"] = list(islice(cycle(dataset["palette"]), len(names)))
        meta["dataset_meta"] = dataset | {"classes": names}
        meta |= {counter: 0 for counter in ("epoch", "iter") if counter in meta}
        if isinstance(meta.get("cfg"), str):  # the inferencer builds the model from this text
            meta["cfg"] = re.sub(r"\b(num_classes ?= ?)\d+", rf"\g<1>{len(names)}", meta["cfg"])
        return extras | {"meta": meta}

    def usage(self, tensors: Tensors, path: Path) -> str:
        return (
            f"In MMDetection's config, set load_from = {str(path)!r} and model.bbox_head.num_classes = "
            f"{self.count_classes(tensors)}, and list the classes in this order in the dataset's metainfo."
        )
