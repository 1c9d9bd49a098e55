"""How far an end-to-end export's detections are from those of `predict`.

    python -m benchmarks end_to_end MODEL IMAGES [--count 24]

Each detection of `predict` that scores 0.3 or more is paired with the nearest of its class from the whole ONNX file.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import dino_extend
from dino_extend.data.images import list_images, open_image
from dino_extend.deploy.end_to_end import WholeFile
from dino_extend.deploy.onnx_runtime import read_onnx
from dino_extend.deploy.samples import Samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    parser.add_argument("--count", type=int, default=24, help="of the images")
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        result = dino_extend.export(checkpoint=options.model, output=Path(folder) / "m.onnx", end_to_end=True)
        whole = WholeFile(read_onnx(result.onnx_file))
    model, errors = dino_extend.load(options.model), []
    for path in Samples(list_images([options.images])).at_most(options.count).paths:
        found = whole(open_image(path))[0]
        for box, score, label in model.predict(path, 0.3).entries():
            own = found.of_classes([label])
            pairs = np.stack([np.abs(own.scores - score), np.abs(own.boxes - box).max(1)], axis=1)
            errors.append(pairs[(pairs * [100, 1]).sum(1).argmin()] if len(own) else [score, np.inf])
    print(f"{result.checks}\n{len(errors)} detections")
    for title, column in zip(("Score", "Box, in pixels"), np.transpose(errors), strict=True):
        print(
            "{}: median {:.1e}, 99th percentile {:.1e}, largest {:.1e}".format(
                title, *np.percentile(column, [50, 99, 100])
            )
        )
