"""Finding onnxruntime-web: in a folder, in the cache, through npm, or on a CDN."""

import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from outjax.errors import OutjaxError, UsageError

VERSION = "1.31.1"
PACKAGE = f"onnxruntime-web@{VERSION}"
_CDN = f"https://cdn.jsdelivr.net/npm/{PACKAGE}/dist"
_NPM_SECONDS = 300
_BANNER = re.compile(rb"ONNX Runtime Web v(\S+)")


class Build(NamedTuple):
    """One of the package's builds."""

    script: str
    binary: str
    binary_bytes: int  # for the progress bar, since hosts that compress do not say


WITH_WEBGPU = Build("ort.webgpu.bundle.min.mjs", "ort-wasm-simd-threaded.asyncify.wasm", 28747738)


@dataclass(frozen=True)
class Runtime:
    """Where the page loads a build from."""

    script_url: str
    binary_url: str
    binary_bytes: int
    note: str

    def settings(self) -> dict[str, Any]:
        """For model.js."""
        binary = {"url": self.binary_url, "bytes": self.binary_bytes}
        return {"script": self.script_url, "binary": binary}


class _Unavailable(OutjaxError):
    """npm cannot supply the package."""


def install(source: str | os.PathLike[str] | None, build: Build, site: Path) -> Runtime:
    """Copy a build into the site, or point at the CDN. `source` is the option `runtime`."""
    if source == "cdn":
        return _on_cdn(build, "as requested")
    if source not in (None, "npm"):
        return _copied(_find_in(Path(source).expanduser(), build), build, site)
    try:
        return _copied(_cached(build), build, site)
    except _Unavailable as error:
        if source is None:
            return _on_cdn(build, f"because {error}")
        raise OutjaxError(
            f"Cannot get {PACKAGE}, because {error}.\n"
            '  Pass runtime="none" or "cdn", or the folder of a copy as runtime.'
        ) from None


def _on_cdn(build: Build, reason: str) -> Runtime:
    note = f"For WebGPU the page loads {PACKAGE} from a CDN (cdn.jsdelivr.net), {reason}."
    return Runtime(f"{_CDN}/{build.script}", f"{_CDN}/{build.binary}", build.binary_bytes, note)


def _copied(folder: Path, build: Build, site: Path) -> Runtime:
    # Some hosts serve .mjs with a type that browsers refuse to run.
    script, binary = f"runtime/{build.script.removesuffix('.mjs')}.js", f"runtime/{build.binary}"
    (site / "runtime").mkdir()
    shutil.copyfile(folder / build.script, site / script)
    shutil.copyfile(folder / build.binary, site / binary)
    banner = _BANNER.search((site / script).read_bytes())
    version = banner[1].decode(errors="replace") if banner else "of an unknown version"
    note = f"The folder holds onnxruntime-web {version}, and the page asks no other host."
    if version != VERSION:
        note += f" The model was made for {VERSION}: see that the page's example matches JAX."
    return Runtime(f"./{script}", f"./{binary}", (site / binary).stat().st_size, note)


def _holds(folder: Path, build: Build) -> bool:
    return (folder / build.script).is_file() and (folder / build.binary).is_file()


def _find_in(folder: Path, build: Build) -> Path:
    places = ("", "dist", "package/dist", "onnxruntime-web/dist")
    for place in (*places, "node_modules/onnxruntime-web/dist"):
        if _holds(folder / place, build):
            return folder / place
    raise UsageError(
        f"runtime={str(folder)!r} is not a folder with {build.script} and {build.binary}.\n"
        f'  Name a copy of the npm package {PACKAGE}, or pass "npm", "cdn" or "none".'
    )


def _cached(build: Build) -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    cache = Path(root).expanduser() / "outjax" / f"onnxruntime-web-{VERSION}"
    if not _holds(cache, build):
        try:
            _download(build, cache)
        except (OSError, tarfile.TarError, EOFError, KeyError) as error:
            raise _Unavailable(f"the package could not be cached in {cache} ({error})") from None
    return cache


def _download(build: Build, cache: Path) -> None:
    npm = shutil.which("npm")
    if npm is None:
        raise _Unavailable("npm is not installed")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        command = [npm, "pack", PACKAGE, "--ignore-scripts", "--loglevel=error"]
        try:
            result = subprocess.run(
                [*command, "--pack-destination", scratch],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_NPM_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise _Unavailable(f"npm did not finish in {_NPM_SECONDS} seconds") from None
        if result.returncode:
            first_line = result.stderr.strip().partition("\n")[0][:200]
            raise _Unavailable(f"npm failed ({first_line or result.returncode})")
        with tarfile.open(Path(scratch, f"onnxruntime-web-{VERSION}.tgz")) as archive:
            for name in (build.script, build.binary):
                member = archive.extractfile(f"package/dist/{name}")
                if member is None:
                    raise KeyError(name)
                # Renamed into place, so that another export never copies half a file.
                Path(scratch, name).write_bytes(member.read())
                Path(scratch, name).replace(cache / name)
