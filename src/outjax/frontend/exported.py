"""`call_exported`, the call of a function that `jax.export` has lowered to StableHLO."""

from typing import Any

from outjax.errors import OutjaxError, Refusal
from outjax.frontend.importer import Importer, rule, trace_graph
from outjax.ir import Node


@rule("call_exported", keys=True)
def _import_call_exported(b: Importer, *operands: Node, exported: Any) -> list[Node]:
    from outjax.loading.stablehlo.module import main_function
    from outjax.loading.stablehlo.reading import read_module

    kept = [operands[index] for index in exported.module_kept_var_idx]
    try:
        module = read_module(exported.mlir_module_serialized)
        # JAX has held the operands' shapes to the module's, as it traced the call.
        main = main_function(module, exported.platforms, checks_shapes=False)
        with b.eqn.ctx.manager:
            graph = trace_graph(lambda *arrays: main.run({}, arrays), [x.type for x in kept])
    except (OutjaxError, Refusal) as error:
        raise Refusal(
            f"The exported function {exported.fun_name} cannot be read: {error}"
        ) from None
    return b.inline(graph, kept)
