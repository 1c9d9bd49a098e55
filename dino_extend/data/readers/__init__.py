"""One reader for each annotation format. None of them imports PyTorch."""

from collections.abc import Sequence
from pathlib import Path

from dino_extend.data.annotations import Annotations
from dino_extend.data.findings import Findings
from dino_extend.data.folder import PictureFolder
from dino_extend.data.readers.coco import read_coco
from dino_extend.data.readers.kitti import FIELDS, read_kitti
from dino_extend.data.readers.label_files import names_in, pair_with_pictures, read_lines
from dino_extend.data.readers.voc import read_voc
from dino_extend.data.readers.yolo import is_class_number, read_yolo
from dino_extend.errors import DinoExtendError

__all__ = ["read_coco", "read_label_folder"]


def read_label_folder(
    folder: Path,
    pictures: PictureFolder,
    findings: Findings,
    format: str | None = None,
    class_names: str | Path | Sequence[str] | None = None,
) -> Annotations:
    """Read a folder that has one label file a picture. Without `format`, the files tell which it is."""
    if not folder.is_dir():
        raise DinoExtendError(f"label_dir {folder} is not a folder. Correct the path in the spec.")
    format = format or _infer_format(folder, pictures)
    if format == "voc":
        return read_voc(folder, pictures, findings)
    if format == "kitti":
        return read_kitti(folder, pictures, findings)
    return read_yolo(folder, pictures, findings, class_names)


def _infer_format(folder: Path, pictures: PictureFolder) -> str:
    if names_in(folder, ".xml"):
        return "voc"
    for path, _, _ in pair_with_pictures(folder, ".txt", pictures):  # a README's long lines would pass for KITTI's
        for _, fields in read_lines(path):
            if len(fields) > FIELDS and not is_class_number(fields[0]):
                return "kitti"
            if len(fields) >= 5 and is_class_number(fields[0]):
                # KITTI with numbers for names has zeros here, where a YOLO polygon has its first point.
                return "kitti" if len(fields) > FIELDS and not "".join(fields[1:4]).strip("0.") else "yolo"
    raise DinoExtendError(
        f"{folder} holds no Pascal VOC, YOLO or KITTI labels that can be recognised. "
        "Check label_dir, or set `format` on the source. A COCO file goes in json_file."
    )
