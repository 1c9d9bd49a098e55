import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes `specs/spec.yaml`, with `work/` as the working directory."""
    for name in ("specs", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def write_spec(content):
        path = tmp_path / "specs" / "spec.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_spec
