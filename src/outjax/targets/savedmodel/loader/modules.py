"""`XlaCallModule`, which is how jax2tf puts a JAX function in a graph."""

import weakref

import numpy as np

from outjax.errors import Refusal, UnsupportedOpError
from outjax.files.description import LoadError
from outjax.loading.stablehlo.module import MainFunction, main_function
from outjax.loading.stablehlo.reading import read_module_apart
from outjax.loading.values import Value, to_jax
from outjax.targets.savedmodel.compat import Operation
from outjax.targets.savedmodel.loader.interpreter import Frame, interprets

_compiled: weakref.WeakKeyDictionary[Operation, MainFunction] = weakref.WeakKeyDictionary()


@interprets("XlaCallModule")
def _load_xla_call_module(frame: Frame, op: Operation, inputs: list[Value]) -> list[Value]:
    try:
        if op not in _compiled:
            platforms = [name.decode() for name in op.get_attr("platforms")]
            _compiled[op] = main_function(read_module_apart(op.get_attr("module")), platforms)
        dtypes = [np.dtype(x.dtype.as_numpy_dtype) for x in op.inputs]
        return list(_compiled[op].run({}, list(map(to_jax, inputs)), dtypes))
    except (LoadError, UnsupportedOpError) as error:
        raise Refusal(str(error)) from None
