"""One reader for each annotation format. None of them imports PyTorch."""

from collections.abc import Sequence
from pathlib import Path

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.data.annotations import Annotations
from dino_extend.data.images import ImageFolder
from dino_extend.data.readers.coco import read_coco
from dino_extend.data.readers.label_files import names_in, pair_with_images, read_lines
from dino_extend.data.readers.label_formats import KITTI_FIELDS, is_class_number, read_kitti, read_voc, read_yolo

__all__ = ["read_coco", "read_label_folder"]


def read_label_folder(
    folder: Path,
    images: ImageFolder,
    findings: Findings,
    format: str | None = None,
    class_names: str | Path | Sequence[str] | None = None,
) -> Annotations:
    """Read a folder that has one label file per image. Without `format`, it is inferred from the files."""
    if not folder.is_dir():
        raise DinoExtendError(f"label_dir {folder} is not a folder. Correct the path in the spec.")
    format = format or _infer_format(folder, images)
    if format == "voc":
        return read_voc(folder, images, findings)
    if format == "kitti":
        return read_kitti(folder, images, findings)
    return read_yolo(folder, images, findings, class_names)


def _infer_format(folder: Path, images: ImageFolder) -> str:
    if names_in(folder, ".xml"):
        return "voc"
    for path, _, _ in pair_with_images(folder, ".txt", images):  # a README's long lines would pass for KITTI's
        for _, fields in read_lines(path):
            if len(fields) > KITTI_FIELDS and not is_class_number(fields[0]):
                return "kitti"
            if len(fields) >= 5 and is_class_number(fields[0]):
                # KITTI with numbers for names has zeros here, where a YOLO polygon has its first point.
                return "kitti" if len(fields) > KITTI_FIELDS and not "".join(fields[1:4]).strip("0.") else "yolo"
    raise DinoExtendError(
        f"{folder} holds no Pascal VOC, YOLO or KITTI labels that can be recognised. "
        "Check label_dir, or set `format` on the source. A COCO file goes in json_file."
    )
