"""A tiny detector of circles and squares, and scenes to run it on. The demo and the notebook use them."""

from pathlib import Path

DETECTOR = Path(__file__).with_name("detector.pth")  # made by scripts/make_demo_detector.py
OLD_CLASSES = ("circle", "square")
NEW_CLASS = "triangle"
INPUT_SIDE = 64  # in pixels; the detector sees every scene at this size
