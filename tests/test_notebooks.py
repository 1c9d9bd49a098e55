"""Each notebook runs in a real kernel. Values added to its `parameters` cell make it small."""

import ast
import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from PIL import Image

import dino_extend
from dino_extend.toy import DETECTOR
from dino_extend.toy.scenes import write_scenes
from tests.open_images import write_open_images
from tests.pages import Page
from tests.tao_cases import tiny_checkpoint

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

FOLDER = Path(__file__).parents[1] / "notebooks"
NAMES = [
    "add_a_class",
    "export_and_verify",
    "name_to_video",
    "own_backbone_and_augmentations",
    "peoplenet_baseball_bat",
]


def read(name):
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    return notebook, [cell for cell in notebook.cells if cell.cell_type == "code"]


@dataclass
class Run:
    cells: list
    facts: dict

    def shown(self, code):
        """The results of the first cell that holds `code`, by MIME type."""
        cell = next(cell for cell in self.cells if code in cell.source)
        return [output.data for output in cell.outputs if "data" in output][-1]

    def page(self, code):
        return Page(self.shown(code)["text/html"])

    def printed(self):
        return "".join(output.get("text", "") for cell in self.cells for output in cell.outputs)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`facts` are expressions, which the kernel evaluates after the last cell. A cell's error fails the test."""
    for name in ("TMPDIR", "IPYTHONDIR", "JUPYTER_DATA_DIR"):  # so that no kernel or profile of the user's is found
        monkeypatch.setenv(name, str(tmp_path))

    def run(name, parameters=None, **facts):
        notebook, cells = read(name)
        if parameters:
            assert cells[0].metadata.tags == ["parameters"]
            cells[0].source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
        entries = ", ".join(f"{key!r}: {expression}" for key, expression in facts.items())
        notebook.cells.append(nbformat.v4.new_code_cell(f"import json\nprint(json.dumps({{{entries}}}))"))
        nbclient.NotebookClient(notebook, timeout=1800, startup_timeout=300).execute(cwd=str(tmp_path))
        return Run(cells, json.loads("".join(output.text for output in notebook.cells[-1].outputs)))

    return run


def test_every_notebook_is_tested_and_listed():
    assert sorted(path.stem for path in FOLDER.glob("*.ipynb")) == NAMES
    manual = (FOLDER.parent / "docs/predict.md").read_text(encoding="utf-8")
    assert [name for name in NAMES if f"(../notebooks/{name}.ipynb)" not in manual] == []


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_is_stored_clean_and_keeps_to_the_public_api(name):
    notebook, cells = read(name)
    nbformat.validate(notebook)
    assert all(cell.outputs == [] and cell.execution_count is None for cell in cells)
    code = "\n".join(cell.source for cell in cells)
    assert set(re.findall(r"\bdino_extend\.(\w+)", code)) <= {*dino_extend.__all__, "toy"}
    links = re.findall(r"\]\(([^)#]+)", "\n".join(cell.source for cell in notebook.cells if cell not in cells))
    assert links and [link for link in links if not (FOLDER / link).is_file()] == []


@pytest.mark.slow
def test_add_a_class(run):
    ran = run("add_a_class", new_ap="trained.comparison.means()['new_mAP']", drop="trained.comparison.worst_drop")
    assert ran.facts["new_ap"] > 0.3 and ran.facts["drop"] == 0
    assert ran.page(".inspect(").column("Class") == ["circle", "square"]
    assert ["2", "triangle", "added, untrained"] in ran.page(".remap(").tables[0]
    assert "Valid: 0 errors" in ran.page(".validate(").text
    trained, found = ran.page(".train("), ran.page(".inference(")
    assert trained.column("Class") == ["circle", "square", "triangle", "Mean of old", "Mean of new"]
    assert trained.column("AP after")[2] == f"{100 * ran.facts['new_ap']:.1f}"
    assert re.search("Gained: .*triangle", trained.text) and len(trained.images) >= 4
    assert ran.shown(".train(")["text/plain"].startswith("Old classes: ")
    assert "triangle" in found.column("Class") and len(found.images) == 4


@pytest.mark.slow
def test_peoplenet_baseball_bat(run, fo, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setenv("FIFTYONE_DATASET_ZOO_DIR", str(tmp_path / "zoo"))
    write_open_images(tmp_path / "zoo", train=12, validation=8)
    classes = ["BG", "Person", "Face", "Bag"]
    tiny_checkpoint(tmp_path / "peoplenet.pth", classes)
    parameters = {
        "EPOCHS": 1,
        "WORKERS": 0,
        "AUGMENTATION": {"scales": [64], "train_random_resize": [64], "test_random_resize": 64},
        "EXPORT_WIDTH": 64,
        "EXPORT_HEIGHT": 64,
        "OPEN_APP": False,
    }
    facts = {"valid": "report.ok", "fields": "list(review.dataset.get_field_schema())"}
    ran = run("peoplenet_baseball_bat", parameters, **facts, labels="exported.files.labels.read_text().splitlines()")
    fetched = ran.page(".fetch_open_images(")
    bats = int(dict(zip(fetched.column("category"), fetched.column("boxes"), strict=True))["Baseball bat"])
    assert ast.literal_eval(ran.shown(".count_values(")["text/plain"])["Baseball bat"] == bats > 0
    assert ran.facts["valid"] and ran.page(".validate(").column("class")[-2:] == ["Face", "Baseball bat"]
    assert ran.page(".train(").column("Status")[:3] == ["old", "old", "new"]  # Bag has no boxes
    assert {"ground_truth", "old_model", "new_model", "forgotten"} <= set(ran.facts["fields"])
    assert "Plan: mode exact" in ran.printed()
    assert "forgotten object" in ran.shown(".view(")["text/plain"]
    assert ran.facts["labels"] == [*classes, "Baseball bat"]
    assert Path(ran.page(".export(").column("Path")[0]).is_file()


@pytest.mark.slow
def test_own_backbone_and_augmentations(run):
    ran = run(
        "own_backbone_and_augmentations",
        {"TRAIN_IMAGES": 16, "VAL_IMAGES": 4, "EPOCHS": 1},
        backbones="sum(isinstance(module, SmallBackbone) for module in model.modules())",
        logits="output.pred_logits.shape",
        saved="trained.checkpoint.with_name('experiment.yaml').read_text()",
    )
    assert "Valid: 0 errors" in ran.page(".validate(").text
    assert ran.shown(".preview(")["image/png"].startswith("iVBOR")  # a PNG's signature, in base 64
    assert ran.page(".train(").column("Class") == ["circle", "square", "Mean of old"]
    assert "__main__:sensor_noise" in ran.facts["saved"]
    assert "never happens unasked" in ran.printed()
    assert ran.facts["backbones"] == 1 and ran.facts["logits"] == [1, 20, 2]


@pytest.mark.slow
def test_export_and_verify(run):
    pytest.importorskip("onnxruntime")
    facts = {"ok": "[verified.ok, failed.ok]", "causes": "[cause.title for cause in failed.causes]"}
    ran = run("export_and_verify", {"IMAGES": 6}, **facts)
    assert ran.facts == {"ok": [True, False], "causes": ["class order (labels)"]}
    assert "net-scale-factor=" in ran.printed()
    assert len(ran.page(".inference(").images) == 4
    measured, verified = ran.page(".evaluate("), ran.page("verified =")
    assert min(map(float, measured.column("AP"))) > 50
    assert verified.column("Checkpoint, AP") == measured.column("AP")
    assert "Passed" in verified.text and verified.column("DeepStream, AP")
    assert "square is shown as nothing" in " ".join(ran.page("failed =").text.split())


@pytest.mark.slow
def test_name_to_video(run, tmp_path):
    av, hub = pytest.importorskip("av"), pytest.importorskip("huggingface_hub")
    pytest.importorskip("transformers")
    try:
        hub.hf_hub_download("google/owlvit-base-patch32", "config.json")
    except OSError:
        pytest.skip("google/owlvit-base-patch32 cannot be downloaded")
    images = Path(write_scenes(tmp_path / "scenes", 10, seed=1)["image_dir"])
    with av.open(tmp_path / "clip.mp4", "w") as video:
        stream = video.add_stream("mpeg4", 10, width=256, height=256)
        for path in sorted(images.iterdir()):
            video.mux(stream.encode(av.VideoFrame.from_image(Image.open(path))))
        video.mux(stream.encode())
    parameters = {"NAMES": ["triangle"], "IMAGES": str(images), "DETECTOR": str(DETECTOR), "EPOCHS": 10}
    ran = run("name_to_video", parameters, classes="model.classes", verdict="trained.verdict.status")
    assert ran.facts == {"classes": ["circle", "square", "triangle"], "verdict": "kept"}
    lines = (tmp_path / "annotated.jsonl").read_text().splitlines()
    assert [json.loads(line)["frame"] for line in lines] == [0, 2, 4, 6, 8]
    with av.open(tmp_path / "annotated.mp4") as video:
        assert len(list(video.decode())) == 5
