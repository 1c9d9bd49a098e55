"""The `export` section."""

from pydantic import Field, PositiveInt

from dino_extend.spec.base import AbsolutePath, Section


class ExportSpec(Section):
    """What `export` does."""

    checkpoint: AbsolutePath | None = None
    """The detector to export. Unset: the latest of `train`."""
    onnx_file: AbsolutePath | None = None
    """The file to write. Unset: the checkpoint's name with `.onnx`, in the output folder."""
    results_dir: AbsolutePath | None = None
    """The output folder. Unset: `<results_dir>/export`."""
    input_width: PositiveInt | None = None
    """Width of the input. Unset: that at which the model sees the data, else 960."""
    input_height: PositiveInt | None = None
    """Height of the input. Unset: that at which the model sees the data, else 544."""
    input_channel: PositiveInt = 3
    """Channels of the input. Only 3 can be exported."""
    batch_size: int = Field(default=-1, ge=-1)
    """Pictures in a batch; -1 for any number."""
    opset_version: PositiveInt = 17
    """ONNX's operator set, from 17 to 20. A lower one is raised to 17."""
    format: str = "onnx"
    """Only `onnx` can be exported."""
    on_cpu: bool = True
    """In TAO, false chooses the plugin form. Here `plugin` does, and false only gives a notice."""
    plugin: bool = False
    """Use TensorRT's deformable-attention plugin, which ONNX Runtime cannot run."""
    fp16: bool = False
    """Store and compute most layers in half precision. Inputs and outputs stay float32."""
