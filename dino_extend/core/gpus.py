"""What an NVIDIA GPU can do: why this PyTorch cannot use it, which wheel can, and whether half precision pays."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

Capability = tuple[int, int]

FIRST_WITH_TENSOR_CORES, FIRST_WITH_BF16 = (7, 0), (8, 0)  # earlier GPUs only emulate bf16
# Turing's two smallest chips have the capability of an RTX 2080 and no tensor cores. Only the name tells them apart.
_SMALL_TURING = re.compile(r"\b(GTX ?16[356]0|MX ?[45]50|CMP 30HX|T(400|5[05]0|600|1[02]00|2000))(?!\d)")

FIRST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
LEGACY_CUDA, CURRENT_CUDA = 12, 13
LEGACY_CAPABILITIES, FIRST_CURRENT_CAPABILITY = ((5, 0), (9, 0)), (7, 5)
_INSTALL = "pip install --force-reinstall {} torchvision --index-url https://download.pytorch.org/whl/{}"
_WHEELS = {
    LEGACY_CUDA: _INSTALL.format('"torch<2.15"', "cu126"),  # 2.14 is the last release that is built for CUDA 12
    CURRENT_CUDA: _INSTALL.format("torch", "cu130"),
}

PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"
QUERY_SECONDS = 20


class Card(NamedTuple):
    name: str
    capability: Capability | None
    driver: int | None = None  # the major version, or the lowest that it can be


def has_tensor_cores(device: torch.device) -> bool:
    """Without them fp16 is no faster, and on a GTX 16xx it is reported to give NaN."""
    capability = torch.cuda.get_device_capability(device)
    if capability != (7, 5):
        return capability >= FIRST_WITH_TENSOR_CORES
    return not _SMALL_TURING.search(torch.cuda.get_device_name(device))


def has_bf16(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= FIRST_WITH_BF16


def why_no_kernels(index: int) -> str | None:
    """For a GPU that PyTorch sees, but on which the first kernel would fail with "no kernel image"."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built:  # as in a build for ROCm
        return None
    try:
        capability = torch.cuda.get_device_capability(index)
    except (RuntimeError, AssertionError):  # CUDA does not start, and says why itself when it is used
        return None
    for kind, major, minor in built:
        # Machine code runs on later GPUs of its own generation, and PTX on all later ones.
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return None
    listed = _listed_card()  # all cards share one driver
    card = Card(torch.cuda.get_device_name(index), capability, listed.driver if isinstance(listed, Card) else None)
    has = ", ".join(f"sm_{major}{minor}" for kind, major, minor in built if kind == "sm")
    return (
        f"PyTorch {torch.__version__} has no kernels for the {card.name}, which is sm_{capability[0]}{capability[1]}. "
        f"It was built for {has}. {_remedy(card)}"
    )


def why_unavailable() -> str | None:
    """Where PyTorch sees no GPU. None if the machine has none, or the user has hidden them."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    card = _listed_card()
    if isinstance(card, str):
        return f'NVIDIA\'s driver does not work: nvidia-smi says "{card}". Restart, or install the driver again.'
    refusal = _refusal()
    if card is None and (found := re.search(r"too old \(found version (\d+)\d{3}\)", refusal)):
        # Without nvidia-smi, only the driver's own version of CUDA is known.
        card = Card("GPU", None, FIRST_DRIVERS.get(int(found[1]), 0))
    if card is None:
        if not _has_card_on(PCI_DEVICES):
            return None
        if torch.version.cuda is not None:
            return (
                "This machine has an NVIDIA GPU, but no driver for it. Install NVIDIA's driver, or if this is a "
                "container, start it with `--gpus all`."
            )
        card = Card("NVIDIA GPU", None, 0)
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} is a CPU-only build, and cannot use the {card.name}. {_remedy(card)}"
    needed = FIRST_DRIVERS.get(int(torch.version.cuda.partition(".")[0]), 0)
    if card.driver is not None and card.driver < needed:
        return (
            f"The driver of the {card.name} is too old: PyTorch {torch.__version__} is built for CUDA "
            f"{torch.version.cuda}, which needs driver {needed} or later. {_remedy(card)}"
        )
    if not refusal:
        return None
    return f'PyTorch cannot start the {card.name}: "{refusal}". Check CUDA_VISIBLE_DEVICES, or restart the machine.'


def _refusal() -> str:
    """PyTorch's own words for why CUDA does not start."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # a CPU-only build raises the second
        return str(error).strip().partition("\n")[0].rstrip(".")
    return ""


def _remedy(card: Card) -> str:
    """The wheel that has kernels for the card and, if there is one, runs on its driver."""
    capability, driver = card.capability or FIRST_CURRENT_CAPABILITY, card.driver
    if capability < LEGACY_CAPABILITIES[0]:
        return "No PyTorch that dino-extend runs on supports so old a GPU."
    has_old_driver = driver is not None and driver < FIRST_DRIVERS[CURRENT_CUDA]
    is_legacy = capability < FIRST_CURRENT_CAPABILITY or (has_old_driver and capability <= LEGACY_CAPABILITIES[1])
    cuda = LEGACY_CUDA if is_legacy else CURRENT_CUDA
    if driver is None or driver >= FIRST_DRIVERS[cuda]:
        return f"To use it, run: {_WHEELS[cuda]}"
    return f"To use it, install driver {FIRST_DRIVERS[cuda]} or later, and run: {_WHEELS[cuda]}"


def _listed_card() -> Card | str | None:
    program = shutil.which("nvidia-smi")
    return _first_card(program) if program else None


@cache
def _first_card(program: str) -> Card | str | None:
    """As the driver lists it, whatever PyTorch was built for; or nvidia-smi's complaint."""

    def query(fields: str) -> subprocess.CompletedProcess[str]:
        command = [program, f"--query-gpu={fields}", "--format=csv,noheader"]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=QUERY_SECONDS)

    try:
        listed, capability = query("name,driver_version"), query("compute_cap")  # an old driver refuses the second
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    line = (listed.stdout.strip() or listed.stderr.strip()).partition("\n")[0]
    if "No devices were found" in line:
        return None
    if listed.returncode or not (card := re.match(r"(.+?), *(\d+)\.", line)):
        return line.rstrip(".")
    known = re.match(r"(\d+)\.(\d)", capability.stdout)
    return Card(card[1], (int(known[1]), int(known[2])) if known else None, int(card[2]))


@cache
def _has_card_on(bus: Path) -> bool:
    with suppress(OSError):
        return any(
            (device / "vendor").read_text().startswith(NVIDIA_VENDOR)
            and (device / "class").read_text().startswith(DISPLAY_CLASS)
            for device in bus.iterdir()
        )
    return False
