"""`outjax serve`."""

import argparse
import contextlib
import webbrowser

from outjax.cli.console import Console
from outjax.errors import OutjaxError
from outjax.targets.web.server import SiteServer

_USUAL_PORT = 8000


def run(arguments: argparse.Namespace, console: Console) -> None:
    try:
        server = SiteServer(
            arguments.folder, _USUAL_PORT if arguments.port is None else arguments.port
        )
    except OutjaxError:
        if arguments.port is not None:
            raise
        server = SiteServer(arguments.folder)
    with server, contextlib.suppress(KeyboardInterrupt):
        console.show(
            f"Serving {arguments.folder} at {server.url} (Ctrl+C stops)",
            {"folder": str(arguments.folder), "url": server.url},
        )
        if arguments.open:
            webbrowser.open(server.url)
        server.serve_forever()
