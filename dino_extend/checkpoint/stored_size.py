"""The input size that a checkpoint stores, as distinct from the default that `remap` fills in when it knows none."""

from dataclasses import replace

from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.surgery import trained_part
from dino_extend.core.preprocessing import Preprocessing, SizeSource

_KNOWN = "input_size_known"  # in the metadata's settings; needed only where the size is TAO's default


def stored_size(checkpoint: Checkpoint) -> Preprocessing | None:
    """The checkpoint's preprocessing, if training or the user chose its size."""
    metadata = checkpoint.metadata
    if metadata.preprocessing != Preprocessing():
        return metadata.preprocessing
    known = metadata.settings.get(_KNOWN)
    if known is None:  # training wrote the file, or a `remap` from before the marker did
        known = not metadata.untrained_rows and metadata.source_fingerprint != checkpoint.fingerprint
    return metadata.preprocessing if known else None


def with_stored_size(checkpoint: Checkpoint, size: Preprocessing | None) -> Checkpoint:
    """With None, the size is unknown. The file still gets TAO's defaults, which other programs may read."""
    rule = (checkpoint.metadata.preprocessing or size or Preprocessing()).deep_pixels
    preprocessing = size or Preprocessing(deep_pixels=rule)
    settings = {key: value for key, value in checkpoint.metadata.settings.items() if key != _KNOWN}
    if preprocessing == Preprocessing():
        settings[_KNOWN] = int(size is not None)
    return replace(checkpoint, metadata=replace(checkpoint.metadata, preprocessing=preprocessing, settings=settings))


def published_size(checkpoint: Checkpoint) -> Preprocessing | None:
    """That at which the weights were trained, whatever size `remap` has stored since."""
    return checkpoint.metadata.published_preprocessing or stored_size(checkpoint)


def to_train_at(checkpoint: Checkpoint, size: Preprocessing) -> Checkpoint:
    """For weights that are about to change, and must be padded as their result will be."""
    return replace(checkpoint, metadata=replace(checkpoint.metadata, preprocessing=size, published_preprocessing=None))


def published_part(checkpoint: Checkpoint) -> Checkpoint:
    """As it was before `remap` added classes or changed its size, against which its add-ons' own sizes count."""
    size, trained = published_size(checkpoint), trained_part(checkpoint)
    return with_stored_size(trained, size) if size else trained


def with_changed_size(checkpoint: Checkpoint, size: SizeSource) -> Checkpoint:
    """At a size that the user gave."""
    published = published_size(checkpoint) if checkpoint.layout.states_size(checkpoint.extras) else None
    changed = (checkpoint.metadata.preprocessing or Preprocessing()).with_size(size)
    metadata = replace(checkpoint.metadata, published_preprocessing=None if published == changed else published)
    return with_stored_size(replace(checkpoint, metadata=metadata), changed)
