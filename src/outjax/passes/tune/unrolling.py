"""Writing out the steps of short scans."""

from outjax import ops
from outjax.ir import CONSTANT, Builder, Node, Rewrites
from outjax.passes.matching import reshaped, sliced
from outjax.passes.simplify.control import Loop

RULES = Rewrites()
_SHORT = 2
# In a scan over stacked layers, unrolling turns the weights into constants that runtimes pack.
_MOST_LAYERS = 128
_MOST_NODES = 10_000


def _scans_weights(loop: Loop) -> bool:
    steps = dict(zip(loop.body.inputs[len(loop.carries) :], loop.sequences))
    for node in loop.body.nodes:
        if node.op in (ops.matmul, ops.linear, ops.conv, ops.conv_transpose):
            weights = node.inputs[1]
            while weights.op in (ops.reshape, ops.transpose, ops.convert):
                weights = weights.inputs[0]
            if weights in steps and steps[weights].op is CONSTANT:
                return True
    return False


@RULES.on(ops.scan)
def _unroll(b: Builder, node: Node) -> list[Node] | None:
    loop = Loop.of(node)
    if not isinstance(loop.length, int) or loop.length * len(loop.body.nodes) > _MOST_NODES:
        return None
    if loop.length > (_MOST_LAYERS if _scans_weights(loop) else _SHORT):
        return None
    state, steps = list(loop.carries), []
    for index in range(loop.length):
        items = [reshaped(b, sliced(b, xs, 0, index, 1), xs.shape[1:]) for xs in loop.sequences]
        results = b.inline(loop.body, [*state, *items, *loop.invariants])
        state = results[: len(state)]
        steps.append([reshaped(b, y, (1, *y.shape)) for y in results[len(state) :]])
    return [*state, *(b(ops.concat, *stack, axis=0) for stack in zip(*steps))]
