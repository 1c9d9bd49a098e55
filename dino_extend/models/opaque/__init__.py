"""Bases that can be run and not trained: ONNX files and Python functions."""
