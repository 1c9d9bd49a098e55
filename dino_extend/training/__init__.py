"""Losses, retention and the Lightning module."""
