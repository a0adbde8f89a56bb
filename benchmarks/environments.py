"""Other consumers and old runtimes, installed apart from the project's own environment."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parent.parent
_FOLDER = Path(os.environ.get("OUTJAX_CONSUMERS", ROOT / ".venv-consumers"))
_SWIFTSHADER = Path("/usr/lib/chromium")  # as Debian installs it


def _installed(name: str, python: str, options: Sequence[str]) -> Path:
    """A folder with the packages of `pins/NAME.txt`, for that version of Python."""
    pins, folder = ROOT / "pins" / f"{name}.txt", _FOLDER / f"{name}-{python}"
    _FOLDER.mkdir(exist_ok=True)
    with FileLock(_FOLDER / "lock"):
        stamp = folder / pins.name
        if not (stamp.exists() and stamp.read_text() == pins.read_text()):
            shutil.rmtree(folder, ignore_errors=True)
            install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "-r", pins]
            versions = ["--python", sys.executable, "--python-version", python]
            subprocess.run([*install, *versions, "--target", folder, *options], check=True)
            shutil.copy(pins, stamp)
    return folder


def consumers() -> Path:
    """To go last on `sys.path`. What they depend on is the project's own already."""
    return _installed("consumers", "{}.{}".format(*sys.version_info), ["--no-deps"])


def old_runtimes() -> Path:
    """For Python 3.11, the newest that tflite-runtime was built for."""
    return _installed("old-runtimes", "3.11", [])


def packaged_models() -> Path:
    """Packages that hold trained models. These wheels are for Python 3.11."""
    return _installed("real-files", "3.11", ["--no-deps"])


def scikit_learn() -> Path:
    """With its exporter, to go last on `sys.path`."""
    return _installed("scikit-learn", "{}.{}".format(*sys.version_info), ["--no-deps"])


def old_python() -> str | None:
    found = (sys.executable, shutil.which("python3.11"), "/usr/bin/python3.11")
    test = "import sys; sys.exit(sys.version_info[:2] != (3, 11))"
    for python in filter(None, found):
        if (
            Path(python).exists()
            and not subprocess.run([python, "-c", test], capture_output=True).returncode
        ):
            return python
    return None


def software_gpu() -> dict[str, str]:
    """The variables under which LiteRT's GPU accelerator runs on Chromium's SwiftShader."""
    driver = _SWIFTSHADER / "vk_swiftshader_icd.json"
    if not driver.exists():
        return {}
    # Only the loader, since Chromium's other libraries would hide the system's.
    loader = _FOLDER / "vulkan" / "libvulkan.so.1"
    loader.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(_FOLDER / "lock"):
        if not loader.is_symlink():
            loader.symlink_to(_SWIFTSHADER / loader.name)
    paths = filter(None, [str(loader.parent), os.environ.get("LD_LIBRARY_PATH")])
    return {"VK_ICD_FILENAMES": str(driver), "LD_LIBRARY_PATH": os.pathsep.join(paths)}


def use_consumers() -> None:
    """Helper processes that start from now on have every consumer."""
    if (folder := str(consumers())) not in sys.path:
        sys.path.append(folder)
        os.environ.update(software_gpu())
