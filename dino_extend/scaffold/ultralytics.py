"""The splits that Ultralytics' data.yaml states: for each, folders of images or text files that list them."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath

from dino_extend.core.classes import short_list
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings, counted
from dino_extend.data.images import ImageFolder
from dino_extend.data.readers.label_files import pair_with_images, read_lines
from dino_extend.data.readers.yolo_names import NAME_FILES, YAML_SUFFIXES, name_files_near, read_yaml
from dino_extend.data.source import load_source
from dino_extend.scaffold.parts import SPLIT, Part, Splits
from dino_extend.scaffold.tree import DatasetTree, role_of
from dino_extend.spec import DataSource

_KEYS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}


def find_data_yaml(tree: DatasetTree) -> Path | None:
    """The one that states the splits. None if there is none, or if the user chose the training annotations."""
    data = tree.root / tree.given
    if data.is_file():
        return data if data.suffix.lower() in YAML_SUFFIXES and _entries(data, "train") else None
    found = []
    for name in () if role_of(tree.given) else tree.files:
        with suppress(DinoExtendError):  # any program's YAML file may lie here
            path = tree.root / name
            if name.lower().endswith(YAML_SUFFIXES) and {"names", "nc"} & set(read_yaml(path)):
                found += [path] if _entries(path, "train") else []
    likely = [path for path in found if path.parent == tree.root and path.name in NAME_FILES] or found
    if len(likely) > 1:
        names = short_list([path.relative_to(tree.root).as_posix() for path in likely])
        raise DinoExtendError(f"The splits of {data} could be those of {names}. Give the right one as DATA.")
    return likely[0] if likely else None


def stated_splits(path: Path, tree: DatasetTree, findings: Findings) -> Splits:
    """There is always a training split."""
    splits = {role: _parts(path, role, tree, findings) for role in _KEYS}
    if not splits["train"]:
        raise DinoExtendError(
            f"The training images of {path} have no YOLO labels, in a `labels` folder or beside them."
        )
    return {role: parts for role, parts in splits.items() if parts}


def _entries(path: Path, role: str) -> list[str]:
    contents = read_yaml(path)
    value: object = next((contents[key] for key in _KEYS[role] if contents.get(key)), [])
    values = value if isinstance(value, list) else [value]
    return [entry for entry in values if isinstance(entry, str) and entry not in ("", "null", "~", "None")]


def _parts(path: Path, role: str, tree: DatasetTree, findings: Findings) -> list[Part]:
    """Beside a folder that has labels, one that has none holds negatives."""
    folders: dict[Path, list[Path] | None] = {}  # and the lists of the images to take from each; None for all
    for entry in _entries(path, role):
        found = _locate(entry, path)
        if found and found.is_dir():
            folders[found] = None
        elif found:
            for folder in _listed_folders(found, tree, findings):
                earlier = folders.get(folder, [])
                folders[folder] = None if earlier is None else [*earlier, found]
        elif role == "train":
            raise DinoExtendError(
                f"{path} has train: {entry}, which does not exist. Correct that or its `path`, or give the folder of "
                "the training labels as DATA."
            )
        else:
            findings.warn(SPLIT, f"{path} has {role}: {entry}, which does not exist. It is left out.")
    has_labels = {folder: any(pair_with_images(_labels_of(folder), ".txt", ImageFolder(folder))) for folder in folders}
    if not any(has_labels.values()):
        if role == "train":
            return []
        findings = Findings()  # these images serve only to be kept out of training
    parts = []
    for folder, lists in folders.items():
        labels = _labels_of(folder)
        spec = DataSource(
            image_dir=folder,
            label_dir=labels,
            format=None if has_labels[folder] else "yolo",
            class_names=names_for(labels, path, tree),
        )
        part = Part.of(load_source(role, spec, findings, skip_broken=tree.skip_broken))
        parts.append(part.only(part.listed_in(lists, Findings()), *lists) if lists else part)
    return [part for part in parts if part.kept.any()]


def names_for(labels: Path, path: Path, tree: DatasetTree) -> Path | None:
    """The source's class_names. Setting it would settle a disagreement between files, which only the user may do."""
    is_needed = path == tree.root / tree.given or path not in name_files_near(labels)
    return path if is_needed and (path.suffix == ".names" or read_yaml(path).get("names")) else None


def _locate(entry: str, path: Path) -> Path | None:
    """The paths are often another machine's, and Roboflow's begin with a needless `../`, so endings count too."""
    parts = PurePosixPath(entry.replace("\\", "/")).parts
    root = os.path.expanduser(str(read_yaml(path).get("path") or "."))  # noqa: PTH111 (never raises)
    bases = [path.parent / root, path.parent, path.parent.parent / root, path.parent / "datasets" / root]
    folders = PurePosixPath(root.replace("\\", "/")).parts
    bases += [near.joinpath(*folders[start:]) for start in range(1, len(folders)) for near in path.parents[:2]]
    endings = [parts[start:] for start in range(1, len(parts)) if parts[start:] != ("images",)]
    tries = [base.joinpath(*parts) for base in bases] + [path.parent.joinpath(*ending) for ending in endings]
    if parts[:1] == ("..",):  # within the dataset first, as another dataset may lie beside it
        tries.insert(0, bases[0].joinpath(*parts[1:]))
    return next((Path(os.path.normpath(one)) for one in tries if os.path.exists(one)), None)  # noqa: PTH110 (as above)


def _listed_folders(path: Path, tree: DatasetTree, findings: Findings) -> list[Path]:
    """Those that hold the images of a list, such that the labels of each are in one folder too."""
    groups: dict[Path, set[str]] = defaultdict(set)
    missing = []
    for line in (" ".join(fields) for _, fields in read_lines(path) if not fields[0].startswith("#")):
        beside = path.parent / line.replace("\\", "/")
        fits = [str(beside)] if os.path.isfile(beside) else tree.folder.find(line)  # noqa: PTH113 (never raises)
        if len(fits) == 1:
            image = Path(os.path.normpath(fits[0]))
            groups[next((one for one in image.parents if one.name == "images"), image.parent)].add(str(image))
        else:
            missing.append(line)
    if missing:
        count = counted(len(missing), "image")
        findings.warn(SPLIT, f"{path} lists {count}, not found or ambiguous: {short_list(missing, 3)}.")
    return [Path(os.path.commonpath([Path(one).parent for one in images])) for images in groups.values()]


def _labels_of(images: Path) -> Path:
    """The last `images` of the path becomes `labels`. Failing that, the labels lie beside the images."""
    labels = Path(re.sub(r"(.*/)images(?=/|$)", r"\1labels", images.as_posix(), count=1))
    return labels if labels.is_dir() else images
