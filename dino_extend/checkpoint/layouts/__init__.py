"""One small layout for each family of checkpoints."""

from dino_extend.checkpoint.layouts.base import Layout, Role
from dino_extend.checkpoint.layouts.idea import Idea
from dino_extend.checkpoint.layouts.mmdetection import MMDetection
from dino_extend.checkpoint.layouts.tao import Tao
from dino_extend.checkpoint.layouts.transformers_detr import TransformersDetr

TAO = Tao()
TRANSFORMERS_DETR = TransformersDetr()
FILE_LAYOUTS = (Idea(), TAO, MMDetection())  # IDEA's first: TAO's takes any file with their common keys

__all__ = ["FILE_LAYOUTS", "TAO", "TRANSFORMERS_DETR", "Layout", "Role"]
