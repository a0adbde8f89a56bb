"""What can be said of a model file without running it. Imports no JAX."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from outjax.errors import OutjaxError, UnsupportedOpError
from outjax.files.signature import Port, Signature

# Of graphs inside graphs: branches, loop bodies and called functions.
MAX_NESTING = 24

# What a foreign file's port has for a size without a name, and for a shape of unknown rank.
ANY_SIZE = "?"
ANY_SHAPE = ("...",)
ANY_TYPE = "any"  # ONNX lets an output go without a type

LFS_POINTER = b"version https://git-lfs"


class LoadError(OutjaxError):
    """A file is not a valid model."""


@dataclass(frozen=True)
class Description:
    format: str
    signatures: dict[str, Signature]  # without those that hold a gradient
    operators: Counter[str]
    weights: dict[str, int]  # the bytes of each stored tensor
    exported_by_outjax: bool
    has_grids: bool = False  # its activations are quantised with fixed scales


def foreign_signature(
    inputs: Sequence[Port], outputs: Sequence[Port], *, draws: bool = False
) -> Signature:
    """One argument for each input, and a key if it `draws`; one array or a tuple as the result."""
    if draws:
        name = "key"
        while name in [port.name for port in inputs]:
            name = f"random_{name}"
        inputs = [*inputs, Port(name, (2,), "uint32", "key")]
    results = 0 if len(outputs) == 1 else {"tuple": list(range(len(outputs)))}
    return Signature(tuple(inputs), tuple(outputs), {"tuple": list(range(len(inputs)))}, results)


def entry_points(signatures: Mapping[str, Signature]) -> dict[str, Signature]:
    gradients = {signature.gradient for signature in signatures.values()}
    return {name: signature for name, signature in signatures.items() if name not in gradients}


def branches(tree: dict[str, Any]) -> tuple[str, list[Any], list[Any]]:
    """The kind, keys and subtrees of one of a signature's trees."""
    [kind] = tree.keys() - {"name"}
    entries = list(enumerate(tree[kind])) if kind in ("tuple", "list") else tree[kind]
    keys = [tuple(key) if isinstance(key, list) else key for key, _ in entries]
    return kind, keys, [subtree for _, subtree in entries]


def leaves_of(tree: Any) -> list[int]:
    """The port of each leaf, or -1 for one that was dropped."""
    if isinstance(tree, dict):
        return [index for subtree in branches(tree)[2] for index in leaves_of(subtree)]
    return [] if tree is None else [tree]


def _ports_in(tree: Any) -> list[int]:
    return [index for index in leaves_of(tree) if index != -1]


def describes(signature: Signature, inputs: Sequence[Port], outputs: Sequence[Port]) -> bool:
    """Whether metadata still fits a graph. A tool that edits one leaves the other as it was."""

    def outline(ports: Sequence[Port]) -> list[Any]:
        return [
            (p.name, p.dtype, [n if isinstance(n, int) else None for n in p.shape]) for p in ports
        ]

    try:
        trees = {"tuple": signature.input_tree["tuple"]}, signature.output_tree
        counts = len(signature.inputs), len(signature.outputs)
        if [sorted(_ports_in(tree)) for tree in trees] != [list(range(n)) for n in counts]:
            raise ValueError
    except (LookupError, RecursionError, TypeError, ValueError):
        raise LoadError("its outjax metadata is damaged") from None
    same_outputs = [port.name for port in signature.outputs] == [port.name for port in outputs]
    return same_outputs and outline(signature.inputs) == outline(inputs)


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise LoadError(f"its graphs call themselves, or nest more than {MAX_NESTING} deep")


def refuse_operators(names: Iterable[str]) -> None:
    if distinct := sorted(set(names)):
        raise UnsupportedOpError(f"it has operators that outjax lacks: {', '.join(distinct)}")
