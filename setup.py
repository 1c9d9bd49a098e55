"""Builds the CPU attention kernel. Everything else about the package is in pyproject.toml."""

from setuptools import Extension, setup

SOURCE = "dino_extend/ops/csrc"

# A plain C library, loaded with ctypes: it needs the headers of neither Python nor PyTorch.
kernel = Extension(
    "dino_extend.ops.csrc.attention",
    sources=[f"{SOURCE}/{name}.c" for name in ("baseline", "avx2", "avx512")],
    depends=[f"{SOURCE}/{name}.h" for name in ("dense", "job", "kernel", "points", "vectors")],
    extra_compile_args=["-O3", "-g0", "-std=gnu11", "-ffp-contract=fast"],
    py_limited_api=True,
    optional=True,  # without a compiler, the package installs and uses PyTorch's operators
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
