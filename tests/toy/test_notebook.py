import json
import tempfile
from pathlib import Path

import pytest

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "add_a_class.ipynb"
CODE_CELLS = [cell for cell in json.loads(NOTEBOOK.read_bytes())["cells"] if cell["cell_type"] == "code"]


def test_the_notebook_is_stored_without_outputs():
    assert [(cell["outputs"], cell["execution_count"]) for cell in CODE_CELLS] == [([], None)] * len(CODE_CELLS)


@pytest.mark.slow
def test_the_notebook_adds_a_class(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    variables = {}
    for cell in CODE_CELLS:
        exec(compile("".join(cell["source"]), cell["id"], "exec"), variables)
    comparison, found = variables["trained"].comparison, variables["found"]
    assert comparison.means()["new_mAP"] > 0.3
    assert comparison.worst_drop < 15
    assert len(found.detections[variables["picture"]]) > 0
