"""CPU-seconds of `inspect` and `remap`, each as a new process, beside `import torch` and the file's own cost.

    python -m benchmarks startup [CHECKPOINT] [--repeats 5]

Without a checkpoint, it makes one of PeopleNet's shape. The file's cost is what a bare script needs, beyond the import,
to load and hash it, and for `remap` also to save it. The limit is 1.5 times the import, plus that cost.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from dino_extend.checkpoint.architecture import architecture_from_spec
from dino_extend.checkpoint.detector import checkpoint_of
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import save_checkpoint
from dino_extend.core.display import text_table
from dino_extend.models.dino.detector import Dino
from dino_extend.spec import ModelSpec

_READ = """
import hashlib, sys, torch
contents = torch.load(sys.argv[1], map_location="cpu")
with open(sys.argv[1], "rb") as file:
    hashlib.file_digest(file, "sha256")
"""
_WRITE = "torch.save(contents, sys.argv[2])"


def write_peoplenet(path: Path) -> Path:
    names = ("BG", "Person", "Face", "Bag")
    detector = Dino(architecture_from_spec(ModelSpec(backbone="fan_small", num_queries=900), len(names)), names)
    save_checkpoint(checkpoint_of(detector, None, Metadata(classes=names)), path)
    return path


def cpu_seconds(arguments: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(checkpoint: Path, output: Path, repeats: int) -> dict[str, float]:
    programs = {
        "import": ["-c", "import torch"],
        "bare inspect": ["-c", _READ, str(checkpoint)],
        "bare remap": ["-c", _READ + _WRITE, str(checkpoint), str(output)],
        "inspect": ["-m", "dino_extend", "inspect", str(checkpoint)],
        "remap": ["-m", "dino_extend", "remap", str(checkpoint), "--add-class", "Baseball bat", "-o", str(output)],
    }
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(repeats):  # in turns, so that a change of load meets them all
        for name, arguments in programs.items():
            seconds[name].append(cpu_seconds(arguments))
            output.unlink(missing_ok=True)
    return {name: median(values) for name, values in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", nargs="?", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = options.checkpoint or write_peoplenet(Path(folder, "peoplenet.pth"))
        print(f"{checkpoint.name}, {checkpoint.stat().st_size / 1e6:.0f} MB; the median of {options.repeats}")
        seconds = measure(checkpoint, Path(folder, "output.pth"), options.repeats)
    rows, torch_import = [], seconds["import"]
    for command in ("inspect", "remap"):
        file = max(0, seconds[f"bare {command}"] - torch_import)
        figures = (seconds[command], torch_import, file, (seconds[command] - file) / torch_import)
        rows.append((command, *(f"{figure:.2f}" for figure in figures)))
    print(text_table(("Command", "CPU-seconds", "import torch", "The file", "Times the import, less the file"), rows))
