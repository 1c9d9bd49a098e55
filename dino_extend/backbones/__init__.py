"""Backbones from outside: timm models, factories and Keras files, opened, measured and matched to checkpoints."""
