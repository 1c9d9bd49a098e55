"""The two DeepStream libraries that hold a parser of DINO's outputs under one name, and how to build the right one."""

FUNCTION = "NvDsInferParseCustomDDETRTAO"
MAX_DETECTIONS = 200  # that it keeps per frame

STOCK_LIBRARY = "libnvds_infercustomparser.so"
STOCK_CLASSES = 4  # it steps through the logits four at a time, whatever their number

_FOLDER = "/opt/nvidia/deepstream/deepstream/lib"
TAO_LIBRARY = "libnvds_infercustomparser_tao.so"
TAO_LIBRARY_PATH = f"{_FOLDER}/{TAO_LIBRARY}"

_COMMANDS = (
    "git clone https://github.com/NVIDIA-AI-IOT/deepstream_tao_apps",
    "cd deepstream_tao_apps/post_processor",
    "CUDA_VER=12.8 make",
    f"sudo cp {TAO_LIBRARY} {_FOLDER}/",
)
HOW_TO_BUILD = "\n  ".join(
    ["Build it beside DeepStream, from the branch for your release (6.3 or later), with your CUDA_VER:", *_COMMANDS]
)


def advice_for(columns: int) -> str:
    """For a model with this many classes, counting the background."""
    lines = [f"The nvinfer config needs {TAO_LIBRARY}, which DeepStream does not ship.", HOW_TO_BUILD]
    if columns != STOCK_CLASSES:
        lines += [
            f"Do not use the stock {STOCK_LIBRARY}, which NVIDIA's PeopleNet config names:",
            f"it takes every model to have {STOCK_CLASSES} classes, and gives wrong boxes for this one's {columns}.",
        ]
    return "\n".join(lines)
