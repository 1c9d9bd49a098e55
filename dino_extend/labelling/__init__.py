"""Model-made labels for images that have none."""
