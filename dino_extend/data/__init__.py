"""Annotations, images and augmentation."""
