"""A command's result, as text or as JSON."""

import json
import math
import re
import sys
from dataclasses import dataclass
from typing import Any, TextIO

# The library's messages name keywords of `export`, which are flags here.
_KEYWORD = re.compile(
    r"""\b(format|runtime|quantize|opset|profile)=["']?([^\s"',]*[^\s"',.])["']?"""
)
_FLAGS = {"check=False": "--no-check", "keep_unused=False": "--drop-unused"}


@dataclass(frozen=True)
class Console:
    stream: TextIO
    as_json: bool

    def show(self, text: str, data: dict[str, Any]) -> None:
        self._print(json.dumps(_finite(data)) if self.as_json else text)

    def fail(self, error: BaseException) -> None:
        message = _KEYWORD.sub(r"--\1 \2", str(error) or type(error).__name__)
        for keyword, flag in _FLAGS.items():
            message = message.replace(keyword, flag)
        print(f"outjax: {message}", file=sys.stderr)
        if self.as_json:
            self.show("", {"error": {"type": type(error).__name__, "message": message}})

    def _print(self, text: str) -> None:
        encoding = getattr(self.stream, "encoding", None) or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), file=self.stream, flush=True)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
