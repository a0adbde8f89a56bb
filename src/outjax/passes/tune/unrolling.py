"""Writing out the steps of short scans, and finding the loops that are scans."""

from outjax import ops
from outjax.ir import Builder, Node, Rewrites
from outjax.passes.matching import reshaped, sliced, splat
from outjax.passes.simplify.control import Loop
from outjax.passes.weights import is_weights

RULES = Rewrites()
_SHORT = 2
# In a scan over stacked layers, unrolling turns the weights into constants that runtimes pack.
_MOST_LAYERS = 128
_MOST_NODES = 10_000
_DECODING = (ops.reshape, ops.transpose, ops.convert, ops.mul, ops.sub)


def _scans_weights(loop: Loop) -> bool:
    steps = dict(zip(loop.body.inputs[len(loop.carries) :], loop.sequences))
    for node in loop.body.nodes:
        if node.op in (ops.matmul, ops.linear, ops.conv, ops.conv_transpose):
            weights = node.inputs[1]
            while weights.op in _DECODING:
                weights = max(weights.inputs, key=lambda x: x.shape == weights.shape)
            if weights in steps and is_weights(steps[weights]):
                return True
    return False


@RULES.on(ops.scan)
def _unroll(b: Builder, node: Node) -> list[Node] | None:
    loop = Loop.of(node)
    if not isinstance(loop.length, int) or loop.length * len(loop.body.nodes) > _MOST_NODES:
        return None
    if loop.length > (_MOST_LAYERS if _scans_weights(loop) else _SHORT):
        return None
    return unrolled(b, loop)


def unrolled(b: Builder, loop: Loop) -> list[Node]:
    state, steps = list(loop.carries), []
    for index in range(loop.length):
        items = [reshaped(b, sliced(b, xs, 0, index, 1), xs.shape[1:]) for xs in loop.sequences]
        results = b.inline(loop.body, [*state, *items, *loop.invariants])
        state = results[: len(state)]
        steps.append([reshaped(b, y, (1, *y.shape)) for y in results[len(state) :]])
    return [*state, *(b(ops.concat, *stack, axis=0) for stack in zip(*steps))]


def as_scan(b: Builder, node: Node) -> list[Node] | None:
    """A `while_loop` that counts up in ones between two numbers."""
    condition, body = node.attrs["condition"], node.attrs["body"]
    [test], count = condition.outputs, len(node.types)
    if test.op is not ops.lt or test.inputs[0] not in condition.inputs[:count]:
        return None
    index = condition.inputs.index(test.inputs[0])
    first, end, stepped = splat(node.inputs[index]), splat(test.inputs[1]), body.outputs[index]
    counts = stepped.op is ops.add and stepped.inputs[0] is body.inputs[index]
    if not (counts and splat(stepped.inputs[1]) == 1 and type(first) is type(end) is int):
        return None
    if end <= first:
        return list(node.inputs[:count])
    return Loop(node.inputs[:count], [], node.inputs[count:], body, end - first).run(b)
