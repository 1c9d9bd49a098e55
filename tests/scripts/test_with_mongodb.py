"""With stand-ins for mongod and micromamba. The FiftyOne tests themselves run on the real ones."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/with_mongodb.sh"
MONGOD = 'echo "$$ $*" > "$VIRTUAL_ENV/started"; echo "Waiting for connections"; exec sleep 60'

pytestmark = pytest.mark.skipif(os.name == "nt", reason="a bash script")


def write_program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def run(tmp_path):
    for name in ("bash", "cp", "dirname", "grep", "mkdir", "mktemp", "rm", "sleep", "tail"):
        (tmp_path / name).symlink_to(shutil.which(name))
    (tmp_path / "python3").symlink_to(sys.executable)

    def run(**variables):
        command = [SCRIPT, "bash", "-c", 'echo "$FIFTYONE_DATABASE_URI"; exit 7']
        variables |= {"PATH": str(tmp_path), "VIRTUAL_ENV": str(tmp_path)}
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    return run


def test_a_given_database_is_used(run):
    done = run(FIFTYONE_DATABASE_URI="mine")
    assert (done.returncode, done.stdout) == (7, "mine\n")


def test_its_own_database_is_stopped_after_a_failure(run, tmp_path):
    write_program(tmp_path / "mongod", MONGOD)
    done = run()
    process, _, address, _, port, *_, folder = (tmp_path / "started").read_text().split()
    assert (done.returncode, done.stdout, address) == (7, f"mongodb://127.0.0.1:{port}\n", "127.0.0.1")
    assert not Path(folder).exists()
    with pytest.raises(ProcessLookupError):
        os.kill(int(process), 0)


def test_it_installs_into_the_environment_once(run, tmp_path):
    assert "no micromamba" in run().stderr
    write_program(tmp_path / "package", MONGOD)
    write_program(tmp_path / "micromamba", 'mkdir -p "$5/bin"; cp "$VIRTUAL_ENV/package" "$5/bin/mongod"')
    first, second = run(), run()
    assert first.returncode == second.returncode == 7
    assert str(tmp_path / "mongodb") in first.stderr and second.stderr == ""


def test_a_database_that_does_not_start(run, tmp_path):
    write_program(tmp_path / "mongod", "echo no room; exit 1")
    done = run()
    assert (done.returncode, done.stdout, done.stderr) == (2, "", "mongod did not start: no room\n")
