import shutil

import numpy as np
import pytest

from dino_extend.core.findings import Findings
from dino_extend.data.image_set import Coverage
from dino_extend.prepare import prepare_training
from dino_extend.prepare.training import prepare, training_sources
from dino_extend.retention.pseudo_labels import as_labelled
from dino_extend.spec import load_spec
from dino_extend.toy import DETECTOR
from tests.datasets import BOX, CORNERS, coco, found, make_spec, write_coco, write_image
from tests.decisions import box, decision, on_image, on_pool_image, write_decisions

CLASSES = ["cat", "dog"]
ELSEWHERE, MOVED = [60, 10, 90, 40], [25, 20, 55, 60]
CAT = box("cat", CORNERS)
SECOND = ("p2.jpg", "dog", CORNERS)


class Project:
    def __init__(self, folder):
        self.folder, self.first = folder, folder / "images" / "p1.jpg"
        self.label([("cat", BOX)])

    def label(self, first, names=CLASSES):
        self.source = write_coco(self.folder, coco(names, [first, [("dog", BOX)]]))

    def decide(self, *images, name="decisions.json"):
        return write_decisions(self.folder / "review" / name, CLASSES, *images)

    def spec(self, *files, **keys):
        decisions = list(map(str, files))
        return load_spec(make_spec(DETECTOR, self.source, model={"add_classes": CLASSES}, decisions=decisions, **keys))

    def prepare(self, *files, **keys):
        experiment = prepare_training(self.spec(*files, **keys))
        experiment.report.raise_on_errors()
        return experiment


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def boxes(experiment):
    images = experiment.train
    rows = zip(images.owners(), images.class_ids, images.boxes.tolist(), strict=True)
    return [(images.path(image).name, experiment.classes[class_id], corners) for image, class_id, corners in rows]


@pytest.mark.parametrize(
    ("decided", "expected"),
    [
        (decision(None, box("dog", ELSEWHERE, 0.9)), [("cat", CORNERS), ("dog", ELSEWHERE)]),
        (decision(CAT, box("cat", MOVED, 0.9)), [("cat", MOVED)]),
        (decision(CAT, box("dog", CORNERS, 0.9)), [("dog", CORNERS)]),
        (decision(CAT, box("cat", MOVED, 0.9), accepted=False), [("cat", CORNERS)]),
        (decision(CAT, None), []),
    ],
)
def test_an_accepted_decision_corrects_the_labels_and_no_file(project, decided, expected):
    before = (project.folder / "train.json").read_bytes()
    experiment = project.prepare(project.decide(on_image(project.first, decided)))
    assert boxes(experiment) == [*(("p1.jpg", *each) for each in expected), SECOND]
    assert (experiment.train.coverage[:, -2:] == Coverage.COMPLETE).all()  # even for a class that lost its last box
    assert (project.folder / "train.json").read_bytes() == before


def test_an_accepted_box_stays_marked_as_a_models(project):
    spec = project.spec(project.decide(on_image(project.first, decision(None, box("dog", ELSEWHERE, 0.9)))))
    (aligned,) = prepare(spec, training_sources(spec), DETECTOR, Findings())[1]
    assert [aligned.boxes.provenance(at) for at in range(3)] == [{}, {"model_labelled": True, "score": 0.9}, {}]


def test_decisions_follow_a_renamed_image_and_merged_names(project):
    file = project.decide(on_image(project.first, decision(CAT, box("cat", MOVED))))
    project.first.rename(project.first.with_name("q1.jpg"))
    project.source = write_coco(project.folder, coco(["kitten", "dog"], [[("kitten", BOX)], [("dog", BOX)]], "q"))
    assert boxes(project.prepare(file, class_aliases={"kitten": "cat"}))[0] == ("q1.jpg", "cat", MOVED)


@pytest.mark.parametrize(
    ("decided", "now", "is_stale"),
    [
        (decision(CAT, box("cat", ELSEWHERE)), [("cat", [12, 20, 30, 40])], True),
        (decision(CAT, None), [("cat", [12, 20, 30, 40])], True),
        (decision(None, box("dog", ELSEWHERE)), [("cat", [60, 10, 30, 30])], True),
        (decision(None, box("cat", ELSEWHERE)), [("cat", [61, 11, 30, 30])], False),
        (decision(CAT, box("cat", ELSEWHERE)), [("cat", [61, 11, 30, 30])], False),
    ],
)
def test_a_label_that_has_changed_since_the_review_wins(project, decided, now, is_stale):
    file = project.decide(on_image(project.first, decided))
    project.label(now)
    experiment = project.prepare(file)
    assert boxes(experiment) == boxes(project.prepare())
    assert ("have changed since the review" in found(experiment.report, "warning").get("decisions", "")) == is_stale


@pytest.fixture
def pool(project):
    complete, partial, empty, rejected = (write_image(project.folder / "pool" / f"{name}.jpg") for name in "abcd")
    accepted, refused = decision(None, box("cat", CORNERS, 0.8)), decision(None, box("dog", MOVED, 0.6), False)
    undecided_values = decision(None, box("dog", ELSEWHERE, 0.5), None)
    return project.decide(
        on_pool_image(complete, accepted, refused, undecided_values, complete=True),
        on_pool_image(partial, accepted, refused),
        on_pool_image(empty, refused, complete=True),
        on_pool_image(rejected, refused),
    )


def test_only_an_image_that_is_marked_complete_teaches_background(project, pool):
    experiment = project.prepare(pool)
    assert boxes(experiment)[2:] == [("a.jpg", "cat", CORNERS), ("a.jpg", "dog", ELSEWHERE), ("b.jpg", "cat", CORNERS)]
    assert experiment.train.crowd[2:].tolist() == [False, True, False]
    assert [path.name for path in experiment.train.paths()[2:]] == ["a.jpg", "b.jpg", "c.jpg"]
    assert as_labelled(experiment.train).exhaustive[2:, -2:].tolist() == [[True, True], [False, False], [True, True]]
    assert (experiment.train.coverage[2:, experiment.classes.index("circle")] == Coverage.UNLABELLED).all()


def test_plain_fine_tuning_takes_only_complete_images(project, pool):
    experiment = project.prepare(pool, retention={"mode": "off"})
    assert [path.name for path in experiment.train.paths()[2:]] == ["a.jpg", "c.jpg"]
    assert "b.jpg" in found(experiment.report, "warning")["decisions"]


def test_a_decided_image_leaves_the_replay_images(project, pool):
    retention = {"replay_sources": [{"image_dir": str(project.folder / "pool")}]}
    experiment = project.prepare(pool, retention=retention)
    assert [experiment.train.path(at).name for at in np.flatnonzero(experiment.replay)] == ["d.jpg"]


def test_a_pool_image_that_has_been_labelled_since_keeps_those_labels(project, pool):
    shutil.copy(project.folder / "pool" / "a.jpg", project.first)
    assert [name for name, *_ in boxes(project.prepare(pool))] == ["p1.jpg", "p2.jpg", "b.jpg"]


def test_a_later_review_corrects_the_boxes_of_an_earlier_one(project, pool):
    later = project.decide(on_image(project.folder / "pool" / "b.jpg", decision(CAT, box("cat", MOVED))), name="2.json")
    assert boxes(project.prepare(pool, later))[-1] == ("b.jpg", "cat", MOVED)


def test_a_pool_that_has_gone_is_read_from_the_reviews_copies(project, pool):
    (project.folder / "pool").rename(project.folder / "gone")
    assert "export/images/a.jpg" in found(prepare_training(project.spec(pool)).report, "error")["decisions"]
    shutil.copytree(project.folder / "gone", pool.parent / "export" / "images")
    assert len(project.prepare(pool).train) == 5
