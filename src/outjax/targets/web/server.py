"""A loopback server for a web export."""

import functools
import sys
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, BinaryIO, ClassVar
from urllib.parse import urlsplit

from outjax.errors import OutjaxError, UsageError

_HOST = "127.0.0.1"
_HEADERS = {
    # Cross-origin isolation, which lets WebAssembly use several threads.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Embedder-Policy": "require-corp",
    "X-Content-Type-Options": "nosniff",
    # The folder may be exported again while a browser has it open.
    "Cache-Control": "no-store",
}


class _Handler(SimpleHTTPRequestHandler):
    # The system's table, on Windows the registry, often has these wrong.
    extensions_map: ClassVar[dict[str, str]] = {  # type: ignore[misc]
        ".css": "text/css; charset=utf-8",
        ".html": "text/html; charset=utf-8",
        ".js": "text/javascript; charset=utf-8",
        ".json": "application/json",
        ".mjs": "text/javascript; charset=utf-8",
        ".onnx": "application/octet-stream",
        ".ts": "text/plain; charset=utf-8",
        ".wasm": "application/wasm",
    }

    def send_head(self) -> BinaryIO | None:
        # Another site could otherwise read the model by pointing its own name at this machine.
        name = urlsplit(f"//{self.headers.get('Host', _HOST)}").hostname
        if name not in (_HOST, "localhost", "::1"):
            self.send_error(HTTPStatus.FORBIDDEN, "Open this page at localhost")
            return None
        if not Path(self.translate_path(self.path)).resolve().is_relative_to(self.directory):
            self.send_error(HTTPStatus.NOT_FOUND)
            return None
        return super().send_head()

    def end_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        super().end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


class SiteServer(ThreadingHTTPServer):
    """Serves a folder to this machine only. Port 0 picks a free one."""

    def __init__(self, folder: Path, port: int = 0) -> None:
        if not (folder / "index.html").is_file():
            raise UsageError(
                f"{folder} is not a folder with an index.html.\n"
                "  Write one with: outjax export FUNCTION INPUT... -o FOLDER --format web"
            )
        handler = functools.partial(_Handler, directory=folder.resolve())
        try:
            super().__init__((_HOST, port), handler)
        except (OSError, OverflowError) as error:
            reason = getattr(error, "strerror", None) or error
            raise OutjaxError(f"Cannot listen on port {port}: {reason}.") from None

    @property
    def url(self) -> str:
        return f"http://{_HOST}:{self.server_port}/"

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A reload breaks off the download in progress.
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)
