"""DINO as plain PyTorch modules, with its matcher and loss."""
