"""Annotations as labelme, CVAT and Label Studio write them. The default box is `CORNERS`, in an image of `SIZE`."""

import json

from tests.datasets import BAT

CVAT_BOX = f'<box label="{BAT}" xtl="10" ytl="20" xbr="40" ybr="60" occluded="0"/>'
RECTANGLE = {"x": 10, "y": 25, "width": 30, "height": 50, "rotation": 0}


def shape(kind="rectangle", *points, **keys):
    return {"label": BAT, "shape_type": kind, "points": points or [[10, 20], [40, 60]], "group_id": None, **keys}


def labelme(*shapes):
    return json.dumps({"shapes": shapes, "imagePath": r"..\stale.jpg", "imageWidth": 100, "imageHeight": 80})


def cvat_image(name, shapes=CVAT_BOX, subset="default"):
    return f'<image id="0" name="{name}" subset="{subset}" width="100" height="80">{shapes}</image>'


def cvat(*entries):
    return f"<annotations><version>1.1</version>{''.join(entries)}</annotations>"


def region(value, kind="rectangle"):
    size = {"original_width": 100, "original_height": 80}
    return {"type": f"{kind}labels", **size, "value": value | {f"{kind}labels": [BAT]}}


def task(image, *results):
    return {"id": 1, "data": {"image": image}, "annotations": [{"was_cancelled": False, "result": results}]}
