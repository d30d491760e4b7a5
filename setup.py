"""Builds the C extension. Everything else is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

if sys.platform != "linux":
    sys.exit(
        f"trl_shared does not support {sys.platform}: it needs Linux's futexes and file locks. "
        "Use a Linux container, a virtual machine or WSL 2."
    )

setup(
    ext_modules=[
        Extension(
            "trl_shared._native.core",
            sources=sorted(glob("trl_shared/_native/*/*.c")),
            depends=sorted(glob("trl_shared/_native/*/*.h")),
            include_dirs=["trl_shared/_native"],
            extra_compile_args=["-std=c11", "-O2", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["m"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
