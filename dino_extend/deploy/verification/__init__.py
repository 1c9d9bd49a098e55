"""Compares a deployed model with its source, and finds the cause of a difference by experiment."""
