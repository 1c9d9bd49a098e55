"""Hub ids, with huggingface_hub's own client against a server on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

from dino_extend import DinoExtendError, inspect, load_spec, remap
from dino_extend.checkpoint.store import find_remaps, open_checkpoint
from dino_extend.labelling.open_vocabulary import is_open_vocabulary

WEIGHT, BIAS = {"class_labels_classifier.weight": torch.ones(3, 4)}, {"class_labels_classifier.bias": torch.ones(3)}


def model_files(*classes, **config):
    return {
        "config.json": json.dumps({"model_type": "detr", "id2label": dict(enumerate(classes))} | config).encode(),
        "preprocessor_config.json": b'{"size": 300}',
        "model.safetensors": save(WEIGHT | BIAS),
        "modeling.py": b"raise SystemExit",
    }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        repository, _, rest = self.path.partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        files = hub.revisions.get(revision, {})
        body, status, headers = b"", 404, {"X-Repo-Commit": hashlib.sha1(revision.encode()).hexdigest()}
        hub.asked.add(name)
        if name in hub.failing:
            status = 403  # as from a proxy. The client would retry a 5xx for many seconds
        elif repository != "/owner/detr":
            headers["X-Error-Code"] = "RepoNotFound"
        elif name not in files:
            headers["X-Error-Code"] = "EntryNotFound" if files else "RevisionNotFound"
        else:
            body, status, headers["ETag"] = files[name], 200, hashlib.sha1(files[name]).hexdigest()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the one model owner/detr."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.hub = SimpleNamespace(revisions={"main": model_files("cat", "dog")}, asked=set(), failing=set())
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for name in ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setattr(constants, name, True)
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server.hub
    server.shutdown()
    server.server_close()


def test_a_hub_model_is_remapped_into_the_working_directory(hub):
    assert remap("owner/detr", "bat").output == Path("detr_add_bat")
    assert hub.asked == {"config.json", "preprocessor_config.json", "model.safetensors"}
    (found,) = find_remaps(open_checkpoint("owner/detr"))
    assert found.metadata.classes == ("cat", "dog", "bat")
    with pytest.raises(DinoExtendError, match="owner/typo does not exist as a file or a folder, and cannot be fetched"):
        inspect("owner/typo")


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/3"])
def test_a_revision_can_be_pinned(hub, revision):
    hub.revisions[revision], pinned = model_files("owl", "elk"), f"owner/detr@{revision}"
    assert (inspect("owner/detr").classes, inspect(pinned).classes) == (("cat", "dog"), ("owl", "elk"))
    assert load_spec({}, [f"train.pretrained_model_path={pinned}"]).train.pretrained_model_path == Path(pinned)
    assert open_checkpoint(remap(pinned, "bat").output.resolve()).metadata.origin == pinned
    assert Path("detr_add_bat").is_dir()
    with pytest.raises(DinoExtendError, match="owner/detr has no revision 'v9'"):
        inspect("owner/detr@v9")


def test_label_takes_a_revision_too(hub):
    hub.revisions["owl"] = model_files(model_type="owlv2")
    assert is_open_vocabulary(Path("owner/detr@owl")) and not is_open_vocabulary(Path("owner/detr"))


@pytest.mark.parametrize("name", ["preprocessor_config.json", "model.safetensors"])
def test_a_failed_download_is_not_a_missing_file(hub, monkeypatch, name):
    hub.failing.add(name)
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        with pytest.raises(DinoExtendError, match=f"The download of {name} from owner/detr failed"):
            inspect("owner/detr")
    hub.failing.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert inspect("owner/detr").preprocessing.short_side == 300


def test_a_sharded_model_without_a_processor_opens_and_then_needs_no_network(hub, monkeypatch):
    shards = {"model-00001-of-00002.safetensors": WEIGHT, "model-00002-of-00002.safetensors": BIAS}
    index = {"weight_map": {key: name for name, tensors in shards.items() for key in tensors}}
    files = {name: save(tensors) for name, tensors in shards.items()}
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    hub.revisions["main"] = files | {"config.json": hub.revisions["main"]["config.json"]}
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert open_checkpoint("owner/detr").tensors.keys() == (WEIGHT | BIAS).keys()


def test_a_model_without_weights_is_named(hub):
    del hub.revisions["main"]["model.safetensors"]
    with pytest.raises(DinoExtendError, match=r"owner/detr has no model\.safetensors"):
        inspect("owner/detr")


def test_a_segmentation_model_is_refused_before_its_weights_come(hub):
    hub.revisions["main"] = model_files("cat", "dog", architectures=["DetrForSegmentation"])
    with pytest.raises(DinoExtendError, match="is a segmentation model"):
        inspect("owner/detr")
    assert hub.asked == {"config.json"}
