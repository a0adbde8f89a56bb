"""Calls into a runtime, made in a helper process so that a crash there is an error here."""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from outjax.errors import OutjaxError, RunError

T = TypeVar("T")
_LONGEST_CAUSE = 700
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}


class _Helper:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from outjax.system.isolation import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env={
                **os.environ,
                **NO_TELEMETRY,
                "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            },
        )

    def call(self, function: Callable[..., Any], arguments: tuple) -> tuple[bool, Any]:
        assert self.process.stdin and self.process.stdout
        self.log.seek(0)
        self.log.truncate()
        pickle.dump((os.getcwd(), function, arguments), self.process.stdin, protocol=5)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def crash(self) -> RunError:
        status = self.process.wait()
        self.log.seek(0)
        last_words = self.log.read().decode(errors="replace").strip()[-_LONGEST_CAUSE:]
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        return RunError(f"the runtime crashed ({how}). {last_words}".strip())

    def stop(self) -> None:
        if self.owner == os.getpid():
            self.process.kill()
            with contextlib.suppress(OSError, ValueError):
                self.process.communicate()
            self.log.close()


_helpers: list[_Helper] = []  # idle ones, kept because starting a runtime takes long
_lock = threading.Lock()


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)` in another process. Its module should not import JAX."""
    with _lock:
        _helpers[:] = [h for h in _helpers if h.owner == os.getpid() and h.process.poll() is None]
        helper = _helpers.pop() if _helpers else _Helper()
    try:
        succeeded, result = helper.call(function, arguments)
    except BaseException as error:
        died = isinstance(error, EOFError | BrokenPipeError | pickle.UnpicklingError)
        failure = helper.crash() if died else error
        helper.stop()
        raise failure from None
    _helpers.append(helper)
    if not succeeded:
        raise result
    return result


@atexit.register
def _stop_helpers() -> None:
    while _helpers:
        _helpers.pop().stop()


def serve() -> None:
    """The helper's loop. Runtimes print to standard output, so replies use a copy of it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        try:
            folder, function, arguments = pickle.load(requests)
            os.chdir(folder)
            reply: tuple[bool, Any] = True, function(*arguments)
        except OutjaxError as error:
            reply = False, error
        except Exception as error:
            reply = False, RunError(str(error).strip()[:_LONGEST_CAUSE] or repr(error))
        pickle.dump(reply, replies, protocol=5)
        replies.flush()
        reply, arguments = (True, None), ()
    os._exit(0)  # its caller was killed, and a runtime may take minutes to free what it holds
