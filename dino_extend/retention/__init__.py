"""Keeping the old classes: what the old model adds to the labels, and the branch of exact mode."""
