"""The one thing that pyproject.toml cannot say: how to build the C runtime."""

from pathlib import Path

from setuptools import Extension, setup

C = Path("src/hlprims/runtime/c")

setup(
    ext_modules=[
        Extension(
            "hlprims.runtime._native",
            sources=sorted(map(str, C.rglob("*.c"))),
            depends=sorted(map(str, C.rglob("*.h"))),
            libraries=["m"],
            extra_compile_args=[
                "-std=gnu11",
                "-O2",
                "-Wall",
                "-Wextra",
                "-pthread",
                "-ffp-contract=off",
            ],
            # Kernels link against this name, and so find the copy that Python has loaded.
            extra_link_args=["-pthread", "-Wl,-soname,libhlprims_runtime.so"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
