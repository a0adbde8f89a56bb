"""Rules for branches and loops. Each array that they carry lives in one buffer."""

from collections.abc import Sequence

from outjax import ops
from outjax.codegen import arrays
from outjax.codegen.arrays import Array, Counter, View, is_same, item
from outjax.codegen.fusion.region import Region
from outjax.codegen.fusion.table import RULES
from outjax.codegen.kernels import Branch, Loop, Repeat
from outjax.codegen.loops.cost import GUESSED_TRIPS
from outjax.ir import Node
from outjax.ir.sizes import estimated_size
from outjax.ir.types import is_integer
from outjax.passes.matching import splat


def _saved(region: Region, value: Array, disturbed: Sequence[View]) -> Array:
    """The value made safe: by a copy of it or, if they are smaller, of the views in danger."""
    parts = {view: arrays.unbroadcast(view) for view in disturbed}
    if sum(estimated_size(x.shape) for x in parts.values()) >= estimated_size(value.shape):
        return region.copy(value)
    copies = {view: arrays.broadcast(region.copy(x), view.shape) for view, x in parts.items()}
    return arrays.with_views(value, lambda view: copies.get(view, view))


def _assign(region: Region, homes: Sequence[View], values: Sequence[Array]) -> None:
    """Store all the values as if at once."""
    moves, overwritten = [], set()
    for home, value in zip(homes, values, strict=True):
        if isinstance(value, View) and is_same(value, home):
            continue
        disturbed = [
            view
            for view in value.views
            if view.source in overwritten
            or (view.source is home.source and not is_same(view, home))
        ]
        moves.append((home, _saved(region, value, disturbed) if disturbed else value))
        overwritten.add(home.source)
    for home, value in moves:
        region.store(home, value)


def _enter_loop(
    region: Region, operands: Sequence[Array], count: int
) -> tuple[list[View], list[Array]]:
    """Homes for the first `count` operands, and the others."""
    homes, pending = [], [*operands[:count], *map(region.materialise, operands[count:])]
    for _ in range(count):
        home, pending = region.claim(pending[0], pending[1:])
        homes.append(home)
    return homes, pending


@RULES.emits(ops.cond)
def _emit_cond(region: Region, node: Node, condition: Array, *operands: Array) -> list[View]:
    arguments: list[Array] = [*map(region.materialise, operands)]
    sides = [node.attrs[name] for name in ("on_true", "on_false")]
    homes: list[View] = []
    for index, type in enumerate(node.types):
        # An operand that one side only hands back is the home, and so is not copied there.
        passed = [
            side.inputs.index(y) for side in sides if (y := side.outputs[index]) in side.inputs
        ]
        if passed and all(arguments[passed[0]] is not home for home in homes):
            [n, *_] = passed
            home, [condition, *rest] = region.claim(
                arguments[n], [condition, *arguments[:n], *arguments[n + 1 :]]
            )
            arguments = [*rest[:n], home, *rest[n:]]
        else:
            home = region.allocate(type)
        homes.append(home)
    inners = [region.inner([home.buffer for home in homes]) for _ in sides]
    for inner, side in zip(inners, sides):
        _assign(inner, homes, inner.run(side, arguments))
    region.steps.append(Branch(arrays.reshape(condition, ()), *(inner.steps for inner in inners)))
    return homes


def _counted(node: Node) -> tuple[int, bool] | None:
    """The trips of a loop that counts up to a limit, and whether that limit stays as it starts."""
    condition, body = node.attrs["condition"], node.attrs["body"]
    [test], given = condition.outputs, dict(zip(condition.inputs, node.inputs))
    carried = condition.inputs[: len(node.types)]
    if test.op is not ops.lt or test.inputs[0] not in carried:
        return None
    index = condition.inputs.index(test.inputs[0])
    stepped, (start, limit) = body.outputs[index], (splat(given.get(x, x)) for x in test.inputs)
    if stepped.op is not ops.add or stepped.inputs[0] is not body.inputs[index]:
        return None
    if not is_integer(stepped.dtype) or splat(stepped.inputs[1]) != 1 or None in (start, limit):
        return None
    return max(0, int(limit) - int(start)), test.inputs[1] not in carried


@RULES.emits(ops.while_loop)
def _emit_while_loop(region: Region, node: Node, *operands: Array) -> list[View]:
    homes, invariants = _enter_loop(region, operands, len(node.types))
    test, body = region.inner(), region.inner([home.buffer for home in homes])
    [flag] = test.run(node.attrs["condition"], [*homes, *invariants])
    _assign(body, homes, body.run(node.attrs["body"], [*homes, *invariants]))
    trips, is_exact = _counted(node) or (1, False)
    if is_exact and trips < 2**31:
        region.steps.append(Repeat(Counter(), trips, body.steps))
    else:
        region.steps.append(Loop(test.steps, flag, body.steps, GUESSED_TRIPS * max(trips, 1)))
    return homes


@RULES.emits(ops.scan)
def _emit_scan(region: Region, node: Node, *operands: Array) -> list[View]:
    carries, sequences = node.attrs["carries"], node.attrs["sequences"]
    homes, others = _enter_loop(region, operands, carries)
    stacks = [region.allocate(stack) for stack in node.types[carries:]]
    counter, body = Counter(), region.inner([home.buffer for home in homes])
    items = [item(xs, [counter]) for xs in others[:sequences]]
    results = body.run(node.attrs["body"], [*homes, *items, *others[sequences:]])
    for stack, y in zip(stacks, results[carries:]):
        body.store(item(stack, [counter]), y)
    _assign(body, homes, results[:carries])
    region.steps.append(Repeat(counter, node.attrs["length"], body.steps))
    return [*homes, *stacks]
