"""`dino-extend share`."""

import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from dino_extend.checkpoint.add_on_file import AddOnFile, Header, add_on_bytes, read_add_on
from dino_extend.checkpoint.hub import ADD_ON_FILE, CARD
from dino_extend.core.display import Displayed, notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import refuse_to_overwrite, write_together
from dino_extend.core.progress import working
from dino_extend.deploy.sharing.card import Card, Source, encoders_of
from dino_extend.deploy.sharing.metrics import metrics_of
from dino_extend.deploy.sharing.push import push_files
from dino_extend.models.add_ons.config import DetectorConfig
from dino_extend.spec.base import HUB_ID, MODEL_FILE_SUFFIXES

_WITHHELD = ("withheld",)  # in place of the digests, since an add-on with none has never seen an image


@dataclass(frozen=True)
class ShareResult(Displayed):
    folder: Path
    hub_id: str | None = None  # OWNER/NAME@COMMIT, if it was pushed
    is_public: bool = False

    @property
    def add_on(self) -> Path:
        return self.folder / ADD_ON_FILE

    @property
    def card(self) -> Path:
        return self.folder / CARD

    def _paragraphs(self) -> list[object]:
        pushed = f"Pushed: {self.hub_id} ({'public' if self.is_public else 'private'})"
        next_step = pushed if self.hub_id else "To upload it, run this again with --push OWNER/NAME."
        use = f"To use it: --add-on {shlex.quote(self.hub_id or str(self.folder))}"
        return [f"Add-on: {self.add_on}\nModel card: {self.card}\n{next_step}\n{use}"]


@working("Sharing")
def share(
    add_on: str | Path,
    output: str | Path,
    *,
    push: str | None = None,
    public: bool = False,
    data_credit: str | None = None,
    license: str | None = None,
) -> ShareResult:
    """Save an add-on as a folder with a model card, and push that to the Hugging Face Hub if asked.

    The folder holds no local path, and nothing that identifies an image.

    Args:
        add_on: An add-on file. The card's metrics come from the `report.json` beside it.
        output: The folder to write. An add-on and a card that are there from an earlier call are replaced.
        push: The repository, as OWNER/NAME. It is created if need be, with the token of `hf auth login`.
        public: Let everyone see it. Otherwise it is pushed only to a private repository.
        data_credit: Whose images and labels it learnt from, and under which terms.
        license: The add-on's licence, as the hub's id for it. By default, that of a base from the hub.

    Returns:
        `.folder`, `.add_on` and `.card`; after a push, `.hub_id` with its commit, and `.is_public`.
    """
    _check_arguments(push, public, license)
    file, result = read_add_on(add_on), ShareResult(Path(output).expanduser())
    _check_folder(result, file)
    header = _without_private_data(file)
    base, encoders = Source.named(header.base.name), tuple(map(Source.named, encoders_of(header)))
    card = Card(header, base, encoders, metrics_of(file), data_credit, license or base.license, push)
    _mention_gaps(card)
    write_together({result.add_on: add_on_bytes(header, file.tensors), result.card: card.text().encode()})
    if push is None:
        return result
    commit, is_public = push_files(push, [result.add_on, result.card], public=public)
    if public and not is_public:
        notice(f"{push} already exists and is private. To make it public, change its settings on the hub.")
    return replace(result, hub_id=f"{push}@{commit}", is_public=is_public)


def _check_arguments(push: str | None, public: bool, license: str | None) -> None:
    if push is not None and (not HUB_ID.fullmatch(push) or "@" in push or push.lower().endswith(MODEL_FILE_SUFFIXES)):
        raise DinoExtendError(f"Cannot push to {push!r}. Give OWNER/NAME, with no revision and no file suffix.")
    if public and push is None:
        raise DinoExtendError("--public is for a push. Add --push OWNER/NAME, or leave it out.")
    if license is not None and not re.fullmatch(r"[a-z0-9][a-z0-9.+_-]*", license):
        raise DinoExtendError(
            f"The licence {license!r} is not an id of the hub. Give one such as apache-2.0, cc-by-4.0 or other."
        )


def _check_folder(result: ShareResult, file: AddOnFile) -> None:
    refuse_to_overwrite(result.add_on, [file.path])
    if result.folder.is_file():
        raise DinoExtendError(f"{result.folder} is a file. Give a folder as the output.")
    if result.card.exists() and not result.add_on.exists():
        raise DinoExtendError(f"{result.card} is not an add-on's card, and would be replaced. Choose another folder.")


def _without_private_data(file: AddOnFile) -> Header:
    """The images' digests would show whether a given photo was trained on."""
    if local := [name for name in encoders_of(file.header) if not HUB_ID.fullmatch(name)]:
        raise DinoExtendError(
            f"{file.path} needs the encoder in the folder {local[0]}, which nobody else has. Put that on the hub, "
            "name it in train.retention.encoders or fast_backbone, and train the add-on again."
        )
    if any(isinstance(part.head, DetectorConfig) for part in file.header.parts):
        raise DinoExtendError(f"{file.path} holds a whole detector. Put that on the hub as a model of its own.")
    base = file.header.base
    name = base.name if HUB_ID.fullmatch(base.name) else re.split(r"[/\\]", base.name)[-1]
    parts = tuple(
        replace(part, trained_on=_WITHHELD if part.trained_on else (), validated_on=()) for part in file.header.parts
    )
    return replace(file.header, parts=parts, base=replace(base, name=name))


def _mention_gaps(card: Card) -> None:
    if card.license is None:
        stated = card.header.base.licence or "not known"
        notice(f"The licence of {card.base.name} is {stated}. The card states none for the add-on: add --license.")
    elif card.header.reads_base and card.base.license not in (None, card.license):
        warn(f"{card.base.name} is under {card.base.license}. Check that it allows {card.license} for this add-on.")
    if not card.data_credit:
        notice("The card credits no data. Most data sets require that: add --data-credit TEXT.")
    for failure in card.header.failures:
        warn(f"The card repeats training's verdict. {failure}")
