"""Three cards, which the base may also take for a book or a remote."""

import json
from dataclasses import replace

import pytest

from dino_extend.evaluation.comparison import compare_detections
from dino_extend.evaluation.report import write_report
from tests.evaluation.scenes import LEFT, RIGHT, found, image_set, noise_image

CLASSES = ["book", "remote", "playing card"]
BOOK, REMOTE, CARD = range(3)


def compared(seconds, truth=((CARD, LEFT),), path="absent.png", score=0.9):
    """`seconds` has the base's detection in each image."""
    images = image_set([truth] * len(seconds), 3, [path] * len(seconds))
    before, after = [found(one) for one in seconds], [found((CARD, LEFT, score), one) for one in seconds]
    return replace(compare_detections(images, CLASSES, before, after, [BOOK, REMOTE]), same_weights={BOOK, REMOTE})


def test_the_report_counts_them_and_offers_both_remedies(tmp_path):
    seconds = [(REMOTE, LEFT, 0.8), (BOOK, LEFT, 0.8), (BOOK, LEFT, 0.95), (BOOK, RIGHT, 0.8)]
    comparison = compared(seconds, path=noise_image(tmp_path / "a.png"))
    assert "Of 4 detected objects of playing card, some are also detected as book (2) or remote (1)" in str(comparison)
    assert 'model.class_replaces: {"playing card": ["book", "remote"]}' in str(comparison)
    assert "--replace-label 'playing card=book,remote'" in str(comparison)

    page = write_report(comparison, tmp_path, "")
    assert "--replace-label" in page.read_text(encoding="utf-8")
    report = json.loads(page.with_suffix(".json").read_bytes())
    assert report["double_labels"] == [{"name": "playing card", "detected": 4, "also": {"book": 2, "remote": 1}}]
    confusion = {(cell["labelled"], cell["detected"]): cell["after"] for cell in report["confusion"]}
    assert [confusion["playing card", name] for name in CLASSES] == [2, 1, 4] and sum(confusion.values()) == 8


@pytest.mark.parametrize(
    "comparison",
    [
        compared([(BOOK, LEFT, 0.8), (BOOK, RIGHT, 0.8)]),
        compared([(BOOK, LEFT, 0.4)] * 3),
        compared([(BOOK, LEFT, 0.8)] * 3, score=0.4),
        compared([(BOOK, LEFT, 0.8)] * 3, truth=[(CARD, LEFT), (BOOK, LEFT)]),
        replace(compared([(BOOK, LEFT, 0.8)] * 3), same_weights=()),
    ],
    ids=["only once", "faint", "too faint to replace it", "labelled as both", "no add-on"],
)
def test_nothing_is_offered(comparison):
    assert comparison.double_labels == [] and "class_replaces" not in str(comparison)
