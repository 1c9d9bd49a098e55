"""A Hugging Face Hub on the loopback interface, for huggingface_hub's own client to push to and download from."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


@dataclass
class Repository:
    files: dict = field(default_factory=dict)
    private: bool = False
    commits: dict = field(default_factory=dict)  # the files of each

    @property
    def head(self):
        commit = hashlib.sha1(repr(self.files).encode()).hexdigest()
        self.commits[commit] = dict(self.files)
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, repositories = unquote(urlsplit(self.path).path), self.server.repositories
        name, _, rest = path.removeprefix("/api/models").removeprefix("/").partition("/resolve/")
        if (repository := repositories.get(name)) is None:
            return self._answer(404, headers={"X-Error-Code": "RepoNotFound"})
        if not rest:
            siblings = [{"rfilename": file} for file in repository.files]
            return self._answer(200, {"id": name, "private": repository.private, "siblings": siblings})
        revision, _, file = rest.partition("/")
        commit = repository.head if revision == "main" else revision
        if (body := repository.commits.get(commit, {}).get(file)) is None:
            missing = "EntryNotFound" if commit in repository.commits else "RevisionNotFound"
            return self._answer(404, headers={"X-Error-Code": missing, "X-Repo-Commit": commit})
        return self._answer(200, body, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()})

    do_HEAD = do_GET

    def do_POST(self):
        body, repositories = self.rfile.read(int(self.headers["Content-Length"])), self.server.repositories
        if self.path == "/api/validate-yaml":
            return self._answer(200, {})
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            if asked["organization"] != "owner":
                return self._answer(403, {"error": "You may not write there"})
            status = 409 if name in repositories else 200
            repositories.setdefault(
                name, Repository(private=asked.get("private") or asked.get("visibility") == "private")
            )
            return self._answer(status, {"url": f"{constants.ENDPOINT}/{name}"})
        name, action, _ = self.path.removeprefix("/api/models/").rsplit("/", 2)
        if action == "preupload":
            files = [
                {"path": one["path"], "uploadMode": "regular", "shouldIgnore": False}
                for one in json.loads(body)["files"]
            ]
            return self._answer(200, {"files": files})
        added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
        repositories[name].files |= {one["path"]: base64.b64decode(one["content"]) for one in added}
        commit = repositories[name].head
        return self._answer(200, {"commitOid": commit, "commitUrl": f"{constants.ENDPOINT}/{name}/commit/{commit}"})

    def _answer(self, status, body=b"", headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Type": "application/json", "Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@contextmanager
def loopback_hub(monkeypatch, cache):
    """Gives its repositories by id. Only `owner` may create one."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.repositories, address = {}, f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server.repositories
    finally:
        server.shutdown()
        server.server_close()
