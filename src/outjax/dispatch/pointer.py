"""One signature's kernel as a C function, for callers that bring their own arrays."""

import ctypes
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from outjax.codegen import native
from outjax.codegen.render.llvm import DIRECT_ENTRY, ENTRY, render_direct_entry
from outjax.dispatch.arguments import ArgumentTypeError, Signature, Statics
from outjax.dispatch.calling import Specification
from outjax.dispatch.dispatcher import Entry, dispatcher
from outjax.dispatch.routes import Route
from outjax.errors import UsageError
from outjax.ir import Type


def _c_function(kernel: Specification, used: Sequence[int], leaves: int) -> Any:
    """`int f(inputs..., outputs..., scratch)` with a `void *` for each, used or not."""
    sizes = {leaf: nbytes for leaf, (_, nbytes) in zip(used, kernel.arguments)}
    image = native.assemble(render_direct_entry(sizes, leaves, len(kernel.results)))
    code = native.link(native.Object(image, {}), DIRECT_ENTRY, **{ENTRY: kernel.address})
    pointers = [ctypes.c_void_p] * (leaves + len(kernel.results) + 1)
    function: Any = ctypes.CFUNCTYPE(ctypes.c_int, *pointers)(code.address)
    function.owners = code, kernel
    return function


def _types(signature: Signature) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in signature.types)


def _refuse_transformations(*_: Any, **__: Any) -> NoReturn:
    raise UsageError("A kernel is native code: it is not for transformations or jax.disable_jit.")


def kernel_of(route: Route | None, statics: Statics, signature: Signature) -> Any:
    if route is None:
        _refuse_transformations()
    if (specification := route.specification) is None:
        raise UsageError("For a kernel, wrap a function that has checks in checkify.checkify.")
    wanted = [Type(shape, dtype) for dtype, shape in specification.results]

    def entry(*args: Any, out: Any = None, **kwargs: Any) -> Entry:
        given = Signature.of(statics, args, kwargs)
        if given[:2] != signature[:2]:
            raise ArgumentTypeError("The kernel is for another structure or other static values.")
        if (types := _types(given)) != _types(signature):
            raise ArgumentTypeError(f"The kernel takes {_types(signature)}, not {types}.")
        outputs = jax.tree.leaves(out)
        found = [Type(x.shape, x.dtype) if type(x) is np.ndarray else type(x) for x in outputs]
        if out is not None and found != wanted:
            listed = ", ".join(map(str, wanted))
            raise ArgumentTypeError(f"out takes a NumPy array for each result: {listed}.")
        # Keywords are flattened in alphabetical order, which may put `out` among the others.
        earlier = {name: x for name, x in kwargs.items() if name < "out"}
        first = len(jax.tree.leaves(statics.split(args, earlier)[1]))
        inputs = [n + len(outputs) * (n >= first) for n in route.used]
        return [*inputs, *range(first, first + len(outputs))], route.call

    kernel = dispatcher(entry, _refuse_transformations, statics)
    function = _c_function(specification, route.used, len(signature.types))
    address = ctypes.cast(function, ctypes.c_void_p).value
    vars(kernel).update(ctypes=function, address=address, scratch_bytes=specification.scratch_bytes)
    return kernel
