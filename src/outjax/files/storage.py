"""Writing to disk: files appear whole or not at all, and weights are never copied whole."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np

from outjax.errors import OutjaxError

_CHUNK_BYTES = 1 << 24
_DRAFT_PREFIX = ".outjax-"


def byte_chunks(array: np.ndarray) -> Iterator[memoryview]:
    """An array's bytes in row-major order, however it is laid out in memory."""
    if array.nbytes <= _CHUNK_BYTES:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    elif len(array) == 1:
        yield from byte_chunks(array[0])
    else:
        rows = max(1, _CHUNK_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            yield from byte_chunks(array[start : start + rows])


def size_on_disk(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@contextlib.contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    """Holds a draft's lock, and removes the draft. What it had moved aside goes back."""
    lock = folder.with_name(f"{folder.name}.lock")
    with filelock.FileLock(lock, blocking=False):
        try:
            yield folder
        finally:
            for backup in folder.glob("old/*"):
                if not (folder.parent / backup.name).exists():
                    os.replace(backup, folder.parent / backup.name)
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):  # Windows removes it on release
                lock.unlink()


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a stand-in for `path`. On success it, and whatever is beside it, is moved in."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for lock in path.parent.glob(f"{_DRAFT_PREFIX}*.lock"):
            # Whoever writes a draft holds its lock, which the system frees however a process ends.
            with contextlib.suppress(OSError), _draft(lock.with_suffix("")):
                pass
        with _draft(path.parent / f"{_DRAFT_PREFIX}{uuid.uuid4().hex}") as scratch:
            new, old = scratch / "new", scratch / "old"
            new.mkdir(parents=True)
            old.mkdir()
            yield new / path.name
            # The main file goes last: until then, readers do not see a new export.
            _move_in(sorted(new.iterdir(), key=lambda x: x.name == path.name), path.parent, old)
    except OSError as error:
        raise OutjaxError(f"Cannot write {path}: {error.strerror or error}.") from error


def _move_in(entries: list[Path], folder: Path, backups: Path) -> None:
    if len(entries) == 1 and entries[0].is_file():
        os.replace(entries[0], folder / entries[0].name)
        return
    try:
        for entry in entries:
            if (folder / entry.name).exists():
                os.replace(folder / entry.name, backups / entry.name)
            os.replace(entry, folder / entry.name)
    except BaseException:
        for entry in entries:
            if not entry.exists():
                shutil.move(folder / entry.name, entry)
            if (backups / entry.name).exists():
                os.replace(backups / entry.name, folder / entry.name)
        raise
