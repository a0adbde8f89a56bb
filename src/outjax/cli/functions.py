"""Finding the function that `package.module:name` or `file.py:name` refers to."""

import contextlib
import difflib
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from outjax.errors import OutjaxError, Problem, Source, UsageError

_MOST_SUGGESTED = 8


def find_function(reference: str) -> Callable[..., Any]:
    # The last colon, since a Windows path has one too. pytest's `::` is a common habit.
    location, colon, name = (part.strip() for part in reference.replace("::", ":").rpartition(":"))
    if not (colon and location and name):
        raise UsageError(
            f"{reference!r} does not name a function.\n"
            "  Write package.module:function or file.py:function."
        )
    is_file = location.lower().endswith(".py") or "/" in location or os.sep in location
    found: Any = _import_file(Path(location).expanduser()) if is_file else _import_module(location)
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            raise UsageError(f"{location} has no {name!r}.{_suggestion(found, attribute)}")
        found = getattr(found, attribute)
    if isinstance(found, type):
        raise UsageError(
            f"{reference} is a class. Make an instance in {location}, and name that instead."
        )
    if not callable(found):
        raise UsageError(f"{reference} is a {type(found).__name__}, which cannot be called.")
    return found


def _suggestion(owner: Any, wanted: str) -> str:
    names = [
        name
        for name, value in getattr(owner, "__dict__", {}).items()
        if callable(value) and not name.startswith("_")
    ]
    if close := difflib.get_close_matches(wanted, names, 1):
        return f" Did you mean {close[0]!r}?"
    return f" It has: {', '.join(names[-_MOST_SUGGESTED:])}." if names else ""


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.replace("-", "_").split(".")):
        raise UsageError(f"{name!r} is neither the name of a module nor a .py file.")
    _search_first(Path.cwd())
    with _running(name):
        return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    path = root = path.resolve()
    while (root.parent / "__init__.py").is_file() and root.parent != root:
        root = root.parent
    # Within a package it is imported under its full name, so that relative imports work.
    name = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
    if root == path and (name in sys.modules or "." in name):
        name = f"_outjax_script_{name.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{path.name} is not a Python file.")
    _search_first(Path.cwd())
    _search_first(root.parent)
    with _running(path.name):
        if root != path:
            return importlib.import_module(name)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


@contextlib.contextmanager
def _running(name: str) -> Iterator[None]:
    """Runs a module's top level, which sees none of our arguments and may fail in any way."""
    words, sys.argv = sys.argv, [name]
    try:
        yield
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{name}.".startswith(f"{missing}."):
            raise UsageError(
                f"There is no module {missing!r}, here or among the installed packages."
            ) from error
        cause = f"Importing {name} raised {type(error).__name__}: {str(error)[:600]}"
        raise OutjaxError(str(Problem(cause, _line_of(error)))) from error
    finally:
        sys.argv = words


def _line_of(error: BaseException) -> Source | None:
    """The deepest top-level line that was running."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return Source(error.filename, error.lineno, "<module>")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    return Source(frames[-1].filename, frames[-1].lineno or 0, "<module>") if frames else None
