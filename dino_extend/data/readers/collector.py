"""Gathering the labels of a source whose format has class names and no ids, with its faults and notes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from dino_extend.core.classes import name_key, short_list
from dino_extend.core.errors import DinoExtendError, OutOfMemoryError
from dino_extend.core.findings import Findings, counted
from dino_extend.data.annotations import Annotations, BoxList, Category, ImageRecord
from dino_extend.data.images import ImageFolder
from dino_extend.data.readers.shapes import Adjustments, Corners, around_points

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
_SHOWN = 160  # characters of an entry, which may hold a whole mask


class NamedCategories:
    """They are numbered as they turn up."""

    def __init__(self) -> None:
        self.categories: list[Category] = []
        self._indices: dict[str, int] = {}

    def index(self, name: str) -> int:
        index = self._indices.setdefault(name_key(name), len(self.categories))
        if index == len(self.categories):
            self.categories.append(Category(index + 1, name))
        return index


class Collector:
    """Boxes and notes go to the image that was added last."""

    def __init__(self, origin: Path, format: str, expected: str) -> None:
        """`expected` says what a good label is."""
        self.origin, self.format, self._expected = origin, format, expected
        self.images: list[ImageRecord] = []
        self.names, self.boxes, self.adjustments = NamedCategories(), BoxList(), Adjustments()
        self._problems: list[str] = []
        self._is_catching = False
        self._grouped: dict[tuple[int, int, str], list[float]] = {}
        self._with_label_file: set[str] = set()

    @contextmanager
    def catching(self, where: object = None, entry: object = None) -> Iterator[None]:
        """Record a fault and carry on. Given `where`, a missing field or a wrong type in `entry` is one too.

        An outer use covers an image, and one within it covers a label of that image.
        """
        count, is_nested, self._is_catching = len(self.images), self._is_catching, True
        try:
            yield
        except OutOfMemoryError:
            raise
        except DinoExtendError as error:
            self._record(str(error), is_nested or len(self.images) > count)
        except _MALFORMED as error:
            if where is None:
                raise
            cause = f"has no {error}" if isinstance(error, KeyError) else "is malformed"
            self._record(f"{where}: {str(entry)[:_SHOWN]} {cause}", is_nested or len(self.images) > count)
        finally:
            self._is_catching = is_nested

    def _record(self, problem: str, is_of_last_image: bool) -> None:
        self._problems.append(problem)
        if is_of_last_image:
            self.images[-1] = replace(self.images[-1], has_bad_label=True)

    def has_label_file(self, names: Iterable[str]) -> None:
        """Even if it is unreadable, these images must not pass for empty."""
        self._with_label_file.update(names)

    def add_image(self, file_name: str, size: tuple[int, int] | None = None, subset: str | None = None) -> None:
        self.images.append(ImageRecord(len(self.images) + 1, file_name, size, subset=subset))
        self._with_label_file.add(file_name)

    def add_box(self, name: Any, corners: Corners, note: str | None = None, group: object = None, **keys: Any) -> None:
        """Shapes of one class and `group` are parts of one object. `keys` are for `BoxList.add`."""
        if not isinstance(name, str | int) or not str(name).strip():
            raise DinoExtendError(f"{self.images[-1].file_name}: an object has no name")
        image, category = len(self.images) - 1, self.names.index(str(name).strip())
        if group is None:
            self.boxes.add(image, category, corners, **keys)
        else:
            self._grouped.setdefault((image, category, str(group)), []).extend(corners)
        if note:
            self.note(note)

    def note(self, kind: str) -> None:
        self.adjustments.add(kind, self.images[-1].file_name)

    def without_label_file(self, images: ImageFolder) -> list[str]:
        return [name for name in images.names if name not in self._with_label_file]

    def note_unused(self, images: ImageFolder, findings: Findings) -> None:
        if unused := self.without_label_file(images):
            message = f"{images.path}: left out {counted(len(unused), 'image')} with no label file in {self.origin}."
            findings.note("no_label_file", message, unused)

    def finish(self, findings: Findings) -> Annotations:
        for (image, category, _), points in self._grouped.items():
            self.boxes.add(image, category, around_points(points))
        if self._problems:
            message = f"{self.origin}: {counted(len(self._problems), 'label')} cannot be read. {self._expected}"
            findings.error("bad_label", message, self._problems)
        if len(subsets := sorted({image.subset for image in self.images if image.subset})) > 1:
            message = f"{self.origin} has the subsets {short_list(subsets)}, and all are read. `init` keeps them apart."
            findings.warn("several_subsets", message)
        self.adjustments.report(self.origin, findings)
        return Annotations(self.origin, self.format, self.names.categories, self.images, self.boxes.finish())
