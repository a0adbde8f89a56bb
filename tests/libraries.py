"""Telling a library that does not import from a failure of ours.

As a program it prints a line for each such library. As a pytest plugin it skips the tests that
import one of those named in `BROKEN_LIBRARIES`.
"""

import os
import subprocess
import sys

import pytest

LIBRARIES = (
    *("flax.linen", "flax.nnx", "equinox", "haiku", "optax", "keras", "numpyro", "diffrax"),
    *("optimistix", "lineax", "blackjax", "mujoco.mjx"),
    *("tensorflow", "onnxruntime", "ai_edge_litert.interpreter", "llvmlite.binding"),
)


class SkippingFinder:
    def __init__(self, report):
        self.causes = dict(line.split(": ", 1) for line in report.splitlines())

    def find_spec(self, name, *_):
        if name in self.causes:
            pytest.skip(f"{name} does not import: {self.causes[name]}", allow_module_level=True)


def pytest_configure():
    sys.meta_path.insert(0, SkippingFinder(os.environ["BROKEN_LIBRARIES"]))


def main():
    broken = 0
    for name in LIBRARIES:
        run = subprocess.run(
            [sys.executable, "-c", f"import {name}"], capture_output=True, text=True
        )
        if run.returncode:
            broken += 1
            print(f"{name}: {(run.stderr.strip() or 'it crashes').splitlines()[-1]}")
    return int(broken > 0)


if __name__ == "__main__":
    sys.exit(main())
