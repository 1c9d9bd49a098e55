"""A DINO whose backbone does not come from a starting detector: one built from the spec, or one swapped in."""

from collections.abc import Sequence

from dino_extend.checkpoint.architecture import architecture_from_spec
from dino_extend.checkpoint.backbone import load_backbone
from dino_extend.core.display import notice, warn
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.backbones.foreign import ForeignBackbone
from dino_extend.models.backbones.opening import PRETRAINED, pretrained_timm, swapped_architecture
from dino_extend.models.dino.detector import Dino
from dino_extend.models.protocol import Network, Student
from dino_extend.spec import ModelSpec, Spec
from dino_extend.spec.target import Kind, is_code, kind_of

SWAPPED_PARTS = ("backbone.", "pyramid.projections.")


def detector_from_spec(model_spec: ModelSpec, classes: Sequence[str], preprocessing: Preprocessing) -> Network:
    detector = Dino(architecture_from_spec(model_spec, len(classes), preprocessing), classes)
    if not start_backbone(detector, model_spec, "the transformer and the heads"):
        notice("The spec names no starting detector and no backbone weights, so all weights start random.")
    return detector


def with_new_backbone(trained: Student, spec: Spec, preprocessing: Preprocessing) -> Network:
    """A detector with the spec's backbone, new input projections, and all the rest of `trained`."""
    assert isinstance(trained, Dino), "no other family's checkpoint opens under such a spec"
    swapped = Dino(swapped_architecture(trained.architecture, spec, preprocessing), trained.classes)
    kept = {name: tensor for name, tensor in trained.state_dict().items() if not name.startswith(SWAPPED_PARTS)}
    swapped.load_state_dict(swapped.state_dict() | kept)
    notice(
        f"{swapped.architecture.backbone_name} replaces the backbone {trained.architecture.backbone_name}. "
        "The transformer and the heads are kept, but every class has to be learnt again from the new features."
    )
    if not start_backbone(swapped, spec.model, "the input projections"):
        warn("The new backbone starts from random weights. Give model.pretrained_backbone_path, or train for long.")
    return swapped


def start_backbone(detector: Dino, model_spec: ModelSpec, other_random_parts: str) -> bool:
    """Give a new backbone its starting weights, and report them. False if there are none."""
    backbone, path = detector.backbone, model_spec.pretrained_backbone_path
    if isinstance(backbone, ForeignBackbone):
        _describe(backbone, model_spec)
    if path and kind_of(model_spec.backbone) is not Kind.KERAS:
        origin, random_parts = str(path), load_backbone(detector, path)
    elif isinstance(backbone, ForeignBackbone) and _take_own_weights(backbone):
        origin, random_parts = backbone.config.source, []
    else:
        detector.requires_grad_(True)  # a ResNet's first convolution, too
        return False
    untrained = ", ".join([*random_parts, other_random_parts])
    notice(f"The backbone starts from {origin}. These start from random weights: {untrained}.")
    return True


def _take_own_weights(backbone: ForeignBackbone) -> bool:
    """Load timm's pretrained weights. A factory or a Keras file brings its own. False if there are none."""
    source, arguments = backbone.config.source, backbone.config.arguments
    if is_code(source):
        return True
    if wanted := bool(arguments.get(PRETRAINED, True)):
        backbone.body.load_state_dict(pretrained_timm(source, arguments).state_dict())
    return wanted


def _describe(backbone: ForeignBackbone, model_spec: ModelSpec) -> None:
    maps = ", ".join(map(str, backbone.config.maps))
    notice(f"The detector reads these maps of {backbone.config.source}: {maps}. TAO cannot load the result.")
    if kind_of(backbone.config.source) is not Kind.KERAS:
        return
    if model_spec.pretrained_backbone_path:
        notice("model.pretrained_backbone_path has no effect, as a Keras file has its own weights.")
    if model_spec.backbone_preprocessing is None:
        warn(
            "A Keras file does not say what pixel values it expects, so it gets the detector's. If it is pretrained, "
            "set model.backbone_preprocessing to caffe, tf, torch, unit (0 to 1) or raw (0 to 255)."
        )
