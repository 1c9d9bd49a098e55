"""Decisions files, as the review page saves them."""

import json

from dino_extend.data.identity import file_digest


def box(name, corners, score=None):
    return {"class": name, "box": list(corners)} | ({"score": score} if score else {})


def decision(label, proposal, accepted=True):
    return {"label": label, "proposal": proposal, "accepted": accepted}


def on_image(path, *decisions):
    return {"image": str(path), "sha256": file_digest(path), "decisions": list(decisions)}


def on_pool_image(path, *decisions, complete=False):
    return on_image(path, *decisions) | {"exported": f"export/images/{path.name}", "complete": complete}


def write_decisions(path, classes, *images, review=None):
    head = {"format": "dino-extend decisions", "format_version": 1, "review": review or path.stem, "proposed_by": "m"}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(head | {"classes": list(classes), "images": list(images)}))
    return path
