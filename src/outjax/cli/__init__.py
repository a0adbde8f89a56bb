"""The `outjax` command. Its help, and `serve`, start without importing JAX."""

import contextlib
import importlib
import os
import sys
from collections.abc import Sequence

from outjax.cli.console import Console
from outjax.cli.parser import parse_arguments
from outjax.errors import MismatchError, OutjaxError, UsageError
from outjax.system.isolation import NO_TELEMETRY

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    os.environ.update(NO_TELEMETRY)
    words = list(sys.argv[1:] if argv is None else argv)
    console = Console(sys.stdout, as_json="--json" in words)
    try:
        arguments = parse_arguments(words)
        arguments.words = words
        command = importlib.import_module(f"outjax.cli.{arguments.command}")
        # What the user's code prints must not mix with the result.
        with contextlib.redirect_stdout(sys.stderr):
            command.run(arguments, console)
    except BrokenPipeError:
        # Python flushes standard output again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OutjaxError, OSError, MemoryError) as error:
        if "--traceback" in words:
            raise
        console.fail(error)
        return 2 if isinstance(error, UsageError) else 3 if isinstance(error, MismatchError) else 1
    except KeyboardInterrupt:
        console.fail(KeyboardInterrupt("Interrupted."))
        return 130
    return 0
