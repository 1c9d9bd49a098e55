#!/bin/sh
# Builds the TensorRT engine. Run it on the GPU, and with the TensorRT version, that will use the engine.
cd -- "$(dirname -- "$0")" || exit
trtexec --onnx=distill.onnx --saveEngine=distill.engine --minShapes=inputs:1x3x96x96 --optShapes=inputs:1x3x96x96 --maxShapes=inputs:1x3x96x96 "$@"
