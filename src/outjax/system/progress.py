"""A progress bar for long work, on terminals only."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

_PATIENCE_SECONDS = 1.0


@contextlib.contextmanager
def progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yields `advance(amount)`. Nothing is drawn for work that ends soon."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True)
    task = bar.add_task(description, total=total)
    timer = threading.Timer(_PATIENCE_SECONDS, bar.start)
    timer.start()
    try:
        yield lambda amount: bar.advance(task, amount)
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
