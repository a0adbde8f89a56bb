"""What an artifact says of its function, without the classes that it names."""

import itertools
import json
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from outjax.errors import OutjaxError, UnsupportedOpError
from outjax.files.description import Description, LoadError, branches, check_nesting
from outjax.files.signature import MAIN, Port, Signature
from outjax.frontend import private
from outjax.frontend.boundary import Leaf, choose_names, joined
from outjax.loading.stablehlo.reading import Module, read_module_apart

_LEAF, _NONE, _TUPLE, _LIST, _DICT, _CUSTOM = range(6)  # the kinds of a pytree's nodes
_PLUMBING = ("constant", "func.call")


@dataclass(frozen=True)
class _Flat:
    """Stands in for the table of a pytree or a function, with flat trees that need no classes."""

    table: Any = None
    counts: tuple[int, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name in ("InTree", "OutTree"):
            return lambda: _Flat(None, (self.counts[name == "OutTree"],))
        if self.table is not None:
            return getattr(self.table, name)
        kind, length = (_TUPLE, self.counts[0]) if self.counts else (_LEAF, 0)
        return lambda *_: {"Kind": kind, "ChildrenLength": length}.get(name, _Flat())


def _tree(table: Any, leaves: Iterator[int], budget: Iterator[int], depth: int = 0) -> Any:
    """As a signature spells it. Tables can be shared, so a small file could hold a huge tree."""
    check_nesting(depth)
    if next(budget, None) is None:
        raise LoadError("it declares more arguments than it has room for")
    if (kind := table.Kind()) in (_LEAF, _NONE):
        return next(leaves) if kind == _LEAF else None
    count = table.ChildrenLength()
    children = [_tree(table.Children(n), leaves, budget, depth + 1) for n in range(count)]
    if kind == _DICT:
        return {"dict": [[table.ChildrenNames(n).decode(), x] for n, x in enumerate(children)]}
    if kind == _CUSTOM and table.CustomName() == b"collections.OrderedDict":
        keys = json.loads(table.CustomAuxdataAsNumpy().tobytes())
        return {"object": list(map(list, zip(keys, children, strict=True))), "name": "OrderedDict"}
    return {"list" if kind == _LIST else "tuple": children}


@dataclass(frozen=True)
class Artifact:
    exported: Any  # with flat pytrees
    trees: Sequence[Any]
    gradient: "Artifact | None"

    @classmethod
    def read(cls, path: Path) -> "Artifact":
        data = path.read_bytes()
        try:
            return cls._of(private.exported_table.GetRootAs(data), len(data), True)
        except OutjaxError:
            raise
        except (
            struct.error,
            ArithmeticError,
            AssertionError,
            AttributeError,
            LookupError,
            TypeError,
        ):
            raise LoadError("it is cut short or damaged") from None
        except (NotImplementedError, StopIteration, ValueError) as error:
            cause = str(error).partition("\n")[0][:120]
            raise LoadError(
                f"it is cut short, damaged, or too old or new for this JAX: {cause}"
            ) from None

    @classmethod
    def _of(cls, table: Any, size: int, with_gradient: bool) -> "Artifact":
        counters, budget = (itertools.count(), itertools.count()), iter(range(size))
        trees = [_tree(x, n, budget) for x, n in zip((table.InTree(), table.OutTree()), counters)]
        exported = private.deserialize_exported(_Flat(table, tuple(map(next, counters))))
        [arguments, keywords] = trees[0]["tuple"]
        trees[0] = [*enumerate(arguments["tuple"]), *map(tuple, keywords["dict"])]
        gradient = table.Vjp() if with_gradient else None
        return cls(exported, trees, gradient and cls._of(gradient, size, False))

    def module(self) -> Module:
        return read_module_apart(self.exported.mlir_module_serialized)

    def signature(self, module: Module) -> Signature:
        """Keyword arguments follow the others. Inputs have the module's names, if it kept any."""
        inputs = [
            x
            for key, tree in self.trees[0]
            for x in _names(tree, key if isinstance(key, str) else f"arg{key}")
        ]
        kept = self.exported.module_kept_var_idx
        named = module.names.get("_wrapped_jax_export_main", module.names["main"])
        for index, name in zip(kept, named[len(named) - len(kept) :]):
            inputs[index] = joined(name) if name and not name.startswith("args[") else inputs[index]
        inputs = choose_names(inputs, None, "inputs")
        outputs = choose_names(list(_names(self.trees[1], "output")), None, "outputs", inputs)
        return Signature(
            _ports(self.exported.in_avals, inputs),
            _ports(self.exported.out_avals, outputs),
            {"tuple": [tree for _, tree in self.trees[0]]},
            self.trees[1],
        )


def _names(tree: Any, prefix: str) -> Iterator[str]:
    if isinstance(tree, int):
        yield joined(prefix)
    elif tree is not None:
        for key, subtree in zip(*branches(tree)[1:]):
            yield from _names(
                subtree, key if prefix == "output" and isinstance(key, str) else f"{prefix}_{key}"
            )


def _ports(avals: Sequence[Any], names: Sequence[str]) -> tuple[Port, ...]:
    def port(aval: Any, name: str) -> Port:
        if aval.dtype == jax.dtypes.float0:
            raise UnsupportedOpError("it takes or gives the tangent of an integer")
        with jax.enable_x64(True):
            return Leaf.of(jax.ShapeDtypeStruct(aval.shape, aval.dtype), name).port(name)

    return tuple(itertools.starmap(port, zip(avals, names, strict=True)))


def from_port(x: Array, port: Port) -> Array:
    """A port holds a complex number's parts. Both it and a module hold a key's words."""
    return jax.lax.complex(x[..., 0], x[..., 1]) if port.kind == "complex" else x


def to_port(x: Array, port: Port) -> Array:
    return jax.numpy.stack([x.real, x.imag], -1) if port.kind == "complex" else x


def describe_artifact(path: Path) -> Description:
    artifact = Artifact.read(path)
    module = artifact.module()
    operators = Counter(op.name for op in module.walk() if op.name not in _PLUMBING)
    stored = (op.attributes["value"] for op in module.walk() if op.name == "constant")
    sizes = [np.asarray(x).nbytes for x in stored if np.ndim(x)]
    weights = {f"constant_{n}": size for n, size in enumerate(sizes)}
    return Description("stablehlo", {MAIN: artifact.signature(module)}, operators, weights, False)
