"""Prediction, metrics and the before-and-after report."""
