"""ONNX files, their checks, and what TensorRT and DeepStream need beside them."""
