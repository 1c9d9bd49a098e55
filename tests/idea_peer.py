"""Builds IDEA's own DINO from a clone of github.com/IDEA-Research/DINO at $IDEA_PEER, for `tests/record_cases.py`.

Its CUDA operator is replaced by the PyTorch attention in the same repository, so it runs on a CPU.
"""

import os
import runpy
import sys
from argparse import Namespace
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock


def build_model(config, changes, swin):
    """The model, and the `args` that its trainer would store. `swin` replaces arguments of that backbone."""
    root = Path(os.environ["IDEA_PEER"])
    sys.path.insert(0, str(root))
    sys.modules.setdefault("MultiScaleDeformableAttention", mock.MagicMock())
    settings = runpy.run_path(str(root / "config/DINO" / f"{config}.py"))
    args = Namespace(**{key: value for key, value in settings.items() if key[0] != "_"} | changes, device="cpu")
    functions, backbone = map(import_module, ("models.dino.ops.functions.ms_deform_attn_func", "models.dino.backbone"))

    def attend(value, shapes, _starts, locations, weights, _step):
        return functions.ms_deform_attn_core_pytorch(value, shapes, locations, weights)

    functions.MSDeformAttnFunction.apply = attend
    with mock.patch.multiple(
        backbone,
        is_main_process=lambda: False,  # or it would download a ResNet
        build_swin_transformer=partial(backbone.build_swin_transformer, **swin),
    ):
        model = import_module("models.dino").build_dino(args)[0]
    model.eval()
    return model, args


def outputs(model, images, padding):
    return model(import_module("util.misc").NestedTensor(images, padding))
