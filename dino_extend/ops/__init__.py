"""Multi-scale deformable attention."""

from dino_extend.ops.reference import reference_attention as deformable_attention

__all__ = ["deformable_attention"]
