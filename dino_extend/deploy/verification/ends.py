"""Checks the two ends of an end-to-end file, which the comparison of its network with the checkpoint leaves out."""

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.onnx_files import read_onnx
from dino_extend.data.image_set import ImageSet
from dino_extend.deploy.detection_check import SLIGHT, compare, run_whole
from dino_extend.deploy.runtime import DeployedModel
from dino_extend.deploy.samples import Samples
from dino_extend.deploy.verification.gap import Cause
from dino_extend.evaluation.predict import predict

IMAGES = 8


def ends_fault(model: DeployedModel, images: ImageSet, count: int) -> Cause | None:
    if (preprocessing := model.built_in_preprocessing) is None:
        return None
    samples = Samples(images.paths()).at_most(IMAGES)
    try:
        found = run_whole(read_onnx(model.path), samples.images(preprocessing, len(samples.paths)), preprocessing)
    except DinoExtendError as error:
        return Cause("graph", "end to end", "The whole file cannot be used.", str(error), fatal=True)
    expected = predict(model, samples.paths, preprocessing, count=count)
    if (check := compare(samples.image_set(len(model.classes)), model.classes, expected, found, SLIGHT)).ok:
        return None
    problem = f"The whole file and the network inside it differ: {check}."
    return Cause("graph", "end to end", problem, "Export this checkpoint again.", fatal=True)
