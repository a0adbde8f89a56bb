"""Builds the dispatcher of `outjax.jit`. Everything else is in pyproject.toml."""

import numpy
from setuptools import Extension, setup

FOLDER = "src/outjax/dispatch/extension"

setup(
    ext_modules=[
        Extension(
            "outjax.dispatch._dispatch",
            sources=[f"{FOLDER}/{name}.c" for name in ("dispatcher", "kernel", "fallback")],
            depends=[f"{FOLDER}/dispatch.h"],
            include_dirs=[numpy.get_include()],
            optional=True,  # without a C compiler, calls are dispatched in Python
        )
    ]
)
