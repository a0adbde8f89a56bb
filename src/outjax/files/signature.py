"""What a file looks like from outside, and the JSON metadata that records it."""

import base64
import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import ml_dtypes  # noqa: F401 - so that NumPy knows bfloat16 by name
import numpy as np

from outjax.errors import OutjaxError

FORMAT_VERSION = 2  # a file that needs none of its fields has version 1
_SINCE_2 = "state", "state_is_internal", "scale", "zero_point"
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
    # If its integers stand for floats, those are `scale * (integer - zero_point)`.
    scale: float | None = None
    zero_point: int | None = None

    def __str__(self) -> str:
        grid = f", scale {self.scale:.9g}, zero point {self.zero_point}" if self.scale else ""
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]{grid}"


@dataclass(frozen=True)
class StateVariable:
    """An array that one call hands to the next."""

    port: Port  # as an input
    next_name: str  # of the output
    # Little-endian and row-major, in Base64. A single element stands for them all.
    initial: str

    @classmethod
    def of(cls, port: Port, next_name: str, value: np.ndarray) -> "StateVariable":
        data, first = value.tobytes(), value.ravel()[:1].tobytes()
        uniform = data == first * value.size
        return cls(port, next_name, base64.b64encode(first if uniform else data).decode())

    def pattern(self) -> np.ndarray:
        """All the initial elements, or the one that they all are."""
        return np.frombuffer(base64.b64decode(self.initial), self.port.dtype)

    def initial_value(self) -> np.ndarray:
        shape: Any = self.port.shape
        return np.broadcast_to(self.pattern(), math.prod(shape)).reshape(shape)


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
    state: tuple[StateVariable, ...] = ()
    # Otherwise it is the last inputs and outputs: a dict after the arguments and after the result.
    state_is_internal: bool = False

    def with_state_as_ports(self) -> "Signature":
        if not self.state_is_internal:
            return self
        ports = [variable.port for variable in self.state]

        def tree(start: int) -> Any:
            return {"dict": [[port.name, n] for n, port in enumerate(ports, start)]}

        return replace(
            self,
            inputs=(*self.inputs, *ports),
            outputs=(*self.outputs, *(replace(v.port, name=v.next_name) for v in self.state)),
            input_tree={"tuple": [*self.input_tree["tuple"], tree(len(self.inputs))]},
            output_tree={"tuple": [self.output_tree, tree(len(self.outputs))]},
            state_is_internal=False,
        )

    def with_state_inside(self) -> "Signature":
        """The reverse of `with_state_as_ports`."""
        return replace(
            self,
            inputs=self.inputs[: -len(self.state)],
            outputs=self.outputs[: -len(self.state)],
            input_tree={"tuple": self.input_tree["tuple"][:-1]},
            output_tree=self.output_tree["tuple"][0],
            state_is_internal=True,
        )


def write_metadata(signatures: Mapping[str, Signature]) -> str:
    ports = (port for x in signatures.values() for port in (*x.inputs, *x.outputs))
    is_first = not any(x.state for x in signatures.values()) and not any(x.scale for x in ports)

    def known(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in fields if not (is_first and name in _SINCE_2)}

    functions = {name: asdict(x, dict_factory=known) for name, x in signatures.items()}
    return json.dumps({"format_version": 1 if is_first else 2, "functions": functions})


def read_metadata(text: str | bytes) -> dict[str, Signature]:
    def port(entry: dict[str, Any]) -> Port:
        return Port(**{**entry, "shape": tuple(entry["shape"])})

    def variable(entry: dict[str, Any]) -> StateVariable:
        found = StateVariable(port(entry["port"]), entry["next_name"], entry["initial"])
        found.initial_value()
        return found

    try:
        metadata = json.loads(text)
        if metadata["format_version"] > FORMAT_VERSION:
            raise OutjaxError(
                f"its metadata has format version {metadata['format_version']}, and this outjax"
                f" reads up to {FORMAT_VERSION}. Upgrade outjax."
            )
        return {
            name: Signature(
                tuple(map(port, entry["inputs"])),
                tuple(map(port, entry["outputs"])),
                entry["input_tree"],
                entry["output_tree"],
                tuple(entry["constraints"]),
                entry["gradient"],
                tuple(map(variable, entry.get("state", ()))),
                entry.get("state_is_internal", False),
            )
            for name, entry in metadata["functions"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise OutjaxError(f"its outjax metadata is damaged ({error!r})") from None
