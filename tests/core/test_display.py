"""Results in a notebook, with class names and paths that look like markup."""

import json
import shutil
from pathlib import Path

import pytest

import dino_extend
from dino_extend.commands.demo import DemoResult
from dino_extend.commands.train import TrainResult
from dino_extend.commands.tune import TuneResult
from dino_extend.toy import DETECTOR, OLD_CLASSES
from dino_extend.toy.scenes import write_scenes
from dino_extend.tuning.records import TrialMetrics, TrialRecord
from tests.pages import Page

NAME = "<script>alert(1)</script> $x$ &amp;"
OUR_TAGS = {"div", "pre", "table", "thead", "tbody", "tr", "th", "td", "code", "figure", "img"}
COMMANDS = ["inspect", "remap", "init", "validate", "train", "demo", "compare", "evaluate", "inference", "tune"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The toy detector's circle is renamed, and a second model has lost it."""
    folder = tmp_path_factory.mktemp("display") / "<i>$y$"
    source = write_scenes(folder / "train", 5, seed=5, labelled=OLD_CLASSES)
    labels = Path(source["json_file"])
    labels.write_text(labels.read_text().replace('"circle"', json.dumps(NAME)))
    remapped = dino_extend.remap(DETECTOR, rename_class={"circle": NAME}, output=folder / "old.pth")
    old, new = remapped.output, dino_extend.remap(remapped.output, drop_class=NAME, output=folder / "new.pth").output
    spec = {
        "results_dir": folder / "results",
        "dataset": {"test_data_sources": source, "workers": 0},
        "evaluate": {"checkpoint": old},
    }
    compared = dino_extend.compare(old, new, spec, max_drop=1)
    trial = TrialRecord(0, "finished", {"train.freeze": NAME}, TrialMetrics(1, 50, 0))
    return {
        "inspect": dino_extend.inspect(old),
        "remap": remapped,
        "init": dino_extend.init(new, folder / "train", output=folder / "train.yaml"),
        "validate": dino_extend.validate(spec),
        "train": TrainResult(new, None, compared.comparison, compared.report_file),
        "demo": DemoResult(new, compared.comparison, folder, compared.report_file, folder),
        "compare": compared,
        "evaluate": dino_extend.evaluate(spec),
        "inference": dino_extend.inference(spec, checkpoint=old, images=source["image_dir"]),
        "tune": TuneResult([trial], trial, folder / "best.yaml", folder / "trials.csv", 2, 1),
    }


@pytest.mark.parametrize("command", COMMANDS)
def test_a_result_has_a_table_and_keeps_names_as_text(results, command):
    page = Page(results[command]._repr_html_())
    assert page.tables and NAME in page.text and "<i>$y$" in page.text
    assert page.tags <= OUR_TAGS and page.typeset_text == ""


@pytest.mark.parametrize("command", COMMANDS)
def test_a_notebook_shows_the_words_that_the_shell_does(results, command):
    printed = [word for word in str(results[command]).split() if not word.startswith("-----")]
    assert Page(results[command]._repr_html_()).text.split()[: len(printed)] == printed


@pytest.mark.parametrize("command", ["compare", "train", "demo"])
def test_lost_objects_are_shown_before_and_after(results, command):
    page = Page(results[command]._repr_html_())
    assert f"Lost: {NAME}" in page.text
    assert len(page.images) == 4 and page.images[0].tobytes() != page.images[1].tobytes()


def test_a_result_outlives_its_images(results):
    found = results["inference"]
    assert [image.size for image in Page(found._repr_html_()).images] == [(256, 256)] * 4
    shutil.rmtree(found.folder)
    page = Page(found._repr_html_())
    assert page.images == [] and NAME in page.column("Class")


def test_ipython_shows_the_text_and_not_the_fields():
    formatters = pytest.importorskip("IPython.core.formatters")
    shown, _ = formatters.DisplayFormatter().format(TrainResult(None))
    assert shown["text/plain"] == Page(shown["text/html"]).text.strip() == "The dry run passed. Nothing was saved."
