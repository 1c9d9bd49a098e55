"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCE = "dino_extend/ops/csrc"

# A plain C library, loaded with ctypes: it needs the headers of neither Python nor PyTorch.
kernel = Extension(
    "dino_extend.ops.csrc.attention",
    sources=[f"{SOURCE}/{name}.c" for name in ("baseline", "avx2", "avx512", "avx512_bf16")],
    depends=sorted(header.as_posix() for header in Path(SOURCE).glob("*.h")),
    extra_compile_args=["-O3", "-g0", "-std=gnu11", "-ffp-contract=fast"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,  # without a compiler, the package installs and uses PyTorch's operators
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
