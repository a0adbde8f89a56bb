"""Kernels on disk, in the folder of JAX's own compilation cache."""

import dataclasses
import functools
import hashlib
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from outjax.codegen import native
from outjax.dispatch.compiler import Compiled, compile_kernel
from outjax.dispatch.costs import cores
from outjax.errors import Problem, Source
from outjax.frontend.fingerprint import fingerprint


def _folder() -> Path | None:
    settings: Any = jax.config
    named = settings.jax_enable_compilation_cache and settings.jax_compilation_cache_dir
    return Path(named, "outjax") if named and "://" not in str(named) else None


@functools.cache
def _own_digest() -> str:
    """Of the source, since a checkout changes while its version number stays."""
    digest = hashlib.blake2b()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _store(path: Path, kernel: Compiled) -> None:
    """Readers see a whole file or none."""
    facts = json.dumps([path.name, *kernel[1:]], default=dataclasses.astuple).encode()
    arrays = {name: x.ravel().view(np.uint8) for name, x in kernel.code.weights.items()}
    arrays |= {"facts": np.frombuffer(facts, "B"), "image": np.frombuffer(kernel.code.image, "B")}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        np.savez(draft := Path(drafts, path.name), **arrays)  # type: ignore[arg-type]
        os.replace(draft, path)


def _load(path: Path) -> Compiled:
    """The archive holds a checksum for each array."""
    with path.open("rb") as file:
        arrays = dict(np.load(file))
    name, used, scratch_bytes, releases_gil, failures = json.loads(arrays.pop("facts").tobytes())
    if name != path.name:
        raise ValueError("the entry is another program's")
    code = native.Object(arrays.pop("image").tobytes(), arrays)
    problems = [Problem(cause, source and Source(*source)) for cause, source, _ in failures]
    return Compiled(code, used, scratch_bytes, releases_gil, problems)


def cached_kernel(jaxpr: Any, at_any_cost: bool) -> Compiled:
    if (folder := _folder()) is None:
        return compile_kernel(jaxpr, at_any_cost)
    key = [fingerprint(jaxpr), _own_digest(), native.host().description, at_any_cost or cores()]
    path = folder / f"{hashlib.blake2b(str(key).encode(), digest_size=20).hexdigest()}.npz"
    try:
        return _load(path)
    except Exception:  # missing, or damaged in any way
        kernel = compile_kernel(jaxpr, at_any_cost)
    try:
        _store(path, kernel)
    except OSError as error:
        warnings.warn(f"The kernel was not cached: {error}", RuntimeWarning, stacklevel=2)
    return kernel
