"""The toy detector, which works at a short side of 64, as a file that does not say so."""

from dataclasses import replace

from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.toy import DETECTOR


def toy_storing(path, preprocessing=None):
    toy = open_checkpoint(DETECTOR)
    save_checkpoint(replace(toy, metadata=replace(toy.metadata, preprocessing=preprocessing)), path)
    return path
