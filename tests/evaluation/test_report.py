import base64
import io
import json
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from PIL import Image

from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.image_set import Coverage
from dino_extend.evaluation.comparison import compare_detections
from dino_extend.evaluation.held_out import check_held_out
from dino_extend.evaluation.report import write_report
from tests.evaluation.scenes import LEFT, MIDDLE, RIGHT, found, image_set, noise_image

CLASSES = ["BG", "Cat", "Dog", "Fox"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]


@pytest.fixture
def image(tmp_path):
    return noise_image(tmp_path / "a.png")


def written(folder, *arguments, **options):
    page = write_report(compare_detections(*arguments, **options), folder)
    return Page(page), json.loads((folder / "report.json").read_bytes())


def fox_learnt_and_dog_lost(image, classes=CLASSES):
    images = image_set([[(1, LEFT), (2, MIDDLE), (3, RIGHT)]], 4, [image])
    before = found((1, LEFT, 0.9), (2, MIDDLE, 0.8), (2, RIGHT, 0.9), (0, LEFT, 0.9))
    return images, classes, [before], [found((1, LEFT, 0.9), (3, RIGHT, 0.7), (3, (0, 40, 9, 50), 0.8))], [0, 1, 2]


def test_the_json_has_the_confusion_and_what_was_gained_and_lost(tmp_path, image):
    _, report = written(tmp_path, *fox_learnt_and_dog_lost(image))
    assert (report["format_version"], report["gained"], report["lost"]) == (1, {"Fox": 1}, {"Dog": 1})
    assert {(cell["labelled"], cell["detected"]): (cell["before"], cell["after"]) for cell in report["confusion"]} == {
        ("Cat", "Cat"): (1, 1),
        ("Dog", "Dog"): (1, 0),
        ("Dog", None): (0, 1),
        ("Fox", "Dog"): (1, 0),
        ("Fox", "Fox"): (0, 1),
        (None, "Fox"): (0, 1),
    }


def test_a_class_whose_scores_collapse_has_lost_its_objects(tmp_path, image):
    images = image_set([[(1, LEFT), (1, RIGHT), (3, MIDDLE)]], 4, [image])
    before, after = found((1, LEFT, 0.9)), found((1, LEFT, 0.02), (1, RIGHT, 0.02), (3, MIDDLE, 0.2))
    _, report = written(tmp_path, images, CLASSES, [before], [after], [0, 1, 2])
    assert (report["gained"], report["lost"]) == ({"Fox": 1}, {"Cat": 1})


def test_detections_in_crowds_and_of_unlabelled_classes_are_not_false(tmp_path, image):
    images = image_set([[(1, LEFT), (1, (25, 0, 90, 60), "crowd")]], 4, [image])
    images.coverage[:, 2] = Coverage.UNLABELLED
    detections = [found((1, LEFT, 0.5), (1, MIDDLE, 0.9), (2, RIGHT, 0.9))]
    _, report = written(tmp_path, images, CLASSES, detections, detections, [0, 1, 2])
    assert report["confusion"] == [{"labelled": "Cat", "detected": "Cat", "before": 1, "after": 1}]


def test_the_page_needs_nothing_else_and_its_images_open(tmp_path, image):
    page, _ = written(tmp_path, *fox_learnt_and_dog_lost(image))
    assert not page.all("script") + page.all("link") + page.all("a")
    assert "url(" not in page.text
    sources = [attributes["src"] for _, attributes in page.elements if "src" in attributes]
    jpegs = [base64.b64decode(source.removeprefix("data:image/jpeg;base64,"), validate=True) for source in sources]
    assert [Image.open(io.BytesIO(jpeg)).format for jpeg in jpegs] == ["JPEG"] * 5
    assert len(page.all("svg")) == 3


def test_names_stay_text(tmp_path):
    name = '"><script>{{ 7 * 7 }}</script> Käfer & co'
    image = noise_image(tmp_path / "<video>.png")
    history = [{"epoch": 1, "ap": {name: 0.5}}]
    page, _ = written(tmp_path, *fox_learnt_and_dog_lost(image, ["BG", "Cat", "Dog", name]), history=history)
    assert name in page.text
    assert "<video>.png" in page.text
    assert not page.all("script") + page.all("video")


def test_the_verdict_leads_and_the_intervals_are_shown(tmp_path, image):
    _, classes, before, after, old_ids = fox_learnt_and_dog_lost(image)
    images = image_set([[(1, LEFT), (2, MIDDLE), (3, RIGHT)]] * 2, 4, [image] * 2)
    page, report = written(tmp_path, images, classes, before * 2, after * 2, old_ids)
    above, _, table = page.text.partition("Accuracy by class")
    assert above.index("Old classes: lost") < above.index("New class, AP")
    assert "-50.0 to -50.0" in table and "95% interval -25.0 to -25.0" in above
    assert report["verdict"]["status"] == "lost"
    assert report["per_class"][1]["change_interval_points"] == pytest.approx([-50, -50])
    assert report["old_mAP_change_interval_points"] == pytest.approx([-25, -25])
    assert report["new_mAP_interval_points"] == pytest.approx([50, 50])


def test_the_page_says_what_was_not_learnt_and_where_a_new_class_fires(tmp_path, image):
    images = image_set([[(3, RIGHT)]] * 5 + [[]], 4, [image] * 6)
    images.coverage[5, 3] = Coverage.UNLABELLED
    page, report = written(tmp_path, images, CLASSES, [found()] * 6, [found((3, LEFT, 0.9))] * 6, [1, 2])
    above = page.text.partition("Accuracy by class")[0]
    assert "New classes: not learnt" in above and "Fox has 1 detection in the 1 image not labelled for it" in above
    assert report["learning"]["status"] == "not learnt"


@pytest.mark.parametrize(
    ("leaked", "seen", "note"),
    [
        ([], False, ""),
        (["b.png", "c.png"], False, "Left out, as copies of training images: 2 images (b.png, c.png)."),
        ([], True, "Every one of these images is also a training image, or a copy of one, so the metrics flatter."),
    ],
)
def test_leaked_images_are_noted_in_the_summary_the_json_and_the_page(tmp_path, image, leaked, seen, note):
    paths = [tmp_path / name for name in leaked]
    comparison = replace(compare_detections(*fox_learnt_and_dog_lost(image)), leaked=paths, measures_seen=seen)
    for text in (str(comparison), Page(write_report(comparison, tmp_path)).text):
        assert note in text and ("training image" in text) == bool(note)
    report = json.loads((tmp_path / "report.json").read_bytes())
    assert (report["leaked_images"], report["measured_on_training_images"]) == (list(map(str, paths)), seen)


def test_without_validation_images_the_page_has_the_verdict_the_sizes_and_the_held_out_images(tmp_path):
    classes = ["BG", "<video>", "<audio>", "<script>"]
    before, after = [found((1, LEFT, 0.9))], [found((3, LEFT, 0.9))]
    comparison = replace(
        compare_detections(image_set([], 4), classes, [], [], [1, 2]),
        held_out=check_held_out(image_set([[]], 4), classes, before, after, [1, 2], {3: None}),
        input_sizes=(Preprocessing(short_side=256), Preprocessing(short_side=378)),
    )
    page = Page(write_report(comparison, tmp_path))
    for text in (
        "Old classes: not verified",
        "The input sizes differ",
        "Held-out replay images: 1",
        "0.500 (fallback)",
    ):
        assert text in page.text
    assert all(name in page.text and not page.all(name[1:-1]) for name in classes[1:])
    assert "Accuracy by class" not in page.text and "Gained" not in page.text


def test_history_is_drawn_for_the_epochs_that_were_measured(tmp_path, image):
    history = [{"epoch": epoch, "ap": {"Fox": ap}} for epoch, ap in enumerate([None, 0.5, 1.0])]
    page, report = written(tmp_path, *fox_learnt_and_dog_lost(image), history=history)
    assert [line["points"].split() for line in page.all("polyline") if "stroke" in line] == [
        ["500.0,-120.0", "1000.0,-240.0"]
    ]
    assert report["history"] == history


def test_without_boxes_the_page_shows_agreement_and_the_lost_detections(tmp_path, image):
    page, report = written(tmp_path, image_set([[]], 4, [image]), CLASSES, [found((2, LEFT, 0.9))], [found()], [1, 2])
    assert report["lost"] == {"Dog": 1}
    assert "Agreement is not accuracy" in page.text
    assert "Precision and recall" not in page.text
    assert len(page.all("img")) == 2


def test_an_image_that_has_gone_costs_only_its_example(tmp_path, capsys):
    page, _ = written(tmp_path, *fox_learnt_and_dog_lost(tmp_path / "gone.png"))
    assert "gone.png" in capsys.readouterr().err
    assert not page.all("img")


def test_with_91_classes_the_new_and_the_worst_come_first(tmp_path, image):
    classes = [f"kind {class_id}." for class_id in range(91)]
    images = image_set([[(class_id, LEFT)] for class_id in range(91)], 91, [image] * 91)
    before = [found((class_id, LEFT, 0.9)) for class_id in range(90)] + [found()]
    after = [found() if class_id == 57 else found((class_id, LEFT, 0.9)) for class_id in range(91)]
    page, _ = written(tmp_path, images, classes, before, after, range(90))
    table = page.text.partition("Accuracy by class")[2]
    assert table.index("kind 90.") < table.index("kind 57.") < table.index("kind 0.") < table.index("79 more")
    assert all(name in table for name in classes)
    assert sum("--share" in cell.get("style", "") for cell in page.all("td")) < 400


def test_the_worst_mistakes_of_the_new_classes_are_shown_with_their_boxes(tmp_path, image):
    page, report = written(tmp_path, *fox_learnt_and_dog_lost(image))
    assert report["mistake_kinds"]["false_positive"] == {"count": 1, "AP50_cost": 0.5}
    assert report["mistake_kinds"]["missed"] == {"count": 0, "AP50_cost": 0}  # the dog is an old class
    assert "Fox, scoring 0.80" in page.text
    boxes = [span["style"] for span in page.all("span") if span.get("class") == "box model"]
    assert boxes == ["left: 0.0%; top: 62.5%; width: 9.4%; height: 15.6%"]
