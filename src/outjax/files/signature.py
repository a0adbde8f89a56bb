"""What a file looks like from outside, and the JSON metadata that records it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from outjax.errors import OutjaxError

FORMAT_VERSION = 1
METADATA_KEY = "outjax"
MAIN = "serving_default"  # the name of a file's only function


@dataclass(frozen=True)
class Port:
    """An input or output as the runtime sees it. A free size is a string such as "2*h"."""

    name: str
    shape: tuple[int | str, ...]
    dtype: str
    # "key": a PRNG key's uint32 data. "complex": real and imaginary parts on the last axis.
    kind: str = "array"

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Signature:
    """A function's ports, and the pytrees that they are the leaves of.

    A tree is `None`, a port's index, or one of `{"tuple": [trees]}`, `{"list": [trees]}`,
    `{"dict": [[key, tree], ...]}`, `{"namedtuple": [[field, tree], ...], "name": ...}` and
    `{"object": [[field, tree], ...], "name": ...}`, for any other pytree class. `input_tree` is
    the tuple of arguments; an input that `keep_unused=False` dropped has the index -1.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    input_tree: Any
    output_tree: Any
    constraints: tuple[str, ...] = ()
    # The function in the same file that holds the VJP. It takes the inputs and then a cotangent
    # for each float output, and gives a cotangent for each float input.
    gradient: str | None = None


def write_metadata(signatures: Mapping[str, Signature]) -> str:
    functions = {name: asdict(signature) for name, signature in signatures.items()}
    return json.dumps({"format_version": FORMAT_VERSION, "functions": functions})


def read_metadata(text: str | bytes) -> dict[str, Signature]:
    def ports(entries: list[dict[str, Any]]) -> tuple[Port, ...]:
        return tuple(Port(**{**entry, "shape": tuple(entry["shape"])}) for entry in entries)

    try:
        metadata = json.loads(text)
        if metadata["format_version"] > FORMAT_VERSION:
            raise OutjaxError(
                f"its metadata has format version {metadata['format_version']}, and this outjax"
                f" reads up to {FORMAT_VERSION}. Upgrade outjax."
            )
        return {
            name: Signature(
                ports(entry["inputs"]),
                ports(entry["outputs"]),
                entry["input_tree"],
                entry["output_tree"],
                tuple(entry["constraints"]),
                entry["gradient"],
            )
            for name, entry in metadata["functions"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise OutjaxError(f"its outjax metadata is damaged ({error!r})") from None
