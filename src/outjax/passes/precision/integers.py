"""Choosing which nodes of a calibrated graph compute in integers, and on which grids."""

from collections.abc import Collection

from outjax import ops
from outjax.ir import CONSTANT, Graph, Node, Trait
from outjax.ir.types import F32
from outjax.passes.analysis import value_range
from outjax.passes.matching import is_constant
from outjax.passes.precision.calibration import Measurements
from outjax.passes.precision.floats import regions_of
from outjax.passes.precision.grids import Grid
from outjax.passes.precision.layers import PRODUCTS
from outjax.passes.weights import is_weights

_HIGHEST_RANK = 5
# A value with outliers leaves so few steps for the rest that its rounding is this share of them.
_COARSEST = 0.1
# These magnify an error near zero, which is where a small variance or energy would be rounded to.
_DELICATE = (ops.sqrt, ops.rsqrt, ops.log, ops.div)
_PICK = (ops.max_pool, ops.avg_pool, ops.resize, ops.reduce_max)
_TAKE_A_CLAMP = (*PRODUCTS, ops.add, ops.sub, ops.mul)
_PROBABILITY = Grid(1 / 256, -128)
# As TFLite's specification has them.
_FIXED = {
    **dict.fromkeys((ops.sigmoid, ops.softmax), _PROBABILITY),
    ops.tanh: Grid(1 / 128, 0),
    ops.log_softmax: Grid(1 / 16, 127),
}


def float_operands(node: Node) -> list[Node]:
    """Those that an integer kernel takes on a grid."""
    data = node.inputs[:1] if node.op in (*PRODUCTS, ops.pad) else node.inputs
    return [x for x in data if x.type and x.dtype == F32]


def _variables(node: Node) -> list[Node]:
    return [x for x in float_operands(node) if not is_weights(x)]


def _is_square(node: Node) -> bool:
    """A square needs twice the bits of its operand."""
    return node.op is ops.mul and node.inputs[0] is node.inputs[1]


def _keeps_grid(node: Node) -> bool:
    return len(float_operands(node)) == 1 and (node.op.has(Trait.MOVES_DATA) or node.op in _PICK)


class Integers:
    """With `whatever_the_loss`, every node that has an integer kernel takes it.

    Nodes that are `exempt` do not.
    """

    def __init__(
        self,
        graph: Graph,
        measured: Measurements,
        kernels: Collection,
        exempt: Collection[Node],
        *,
        whatever_the_loss: bool,
        is_symmetric: bool = False,
    ) -> None:
        self._measured, self._kernels, self._exempt = measured, kernels, exempt
        self._is_forced, self._is_symmetric = whatever_the_loss, is_symmetric
        self._ports = {*graph.inputs, *graph.outputs}
        self._grids: dict[Node, Grid] = {}
        self.nodes: set[Node] = set()
        self.clamped: set[Node] = set()  # their kernel applies the ReLU that reads them
        for region in regions_of(graph):
            self._choose(region)

    def grid(self, node: Node) -> Grid:
        if node not in self._grids:
            histogram = self._measured.histogram(node)
            is_whole = node in self._ports or is_constant(node)
            self._grids[node] = histogram.whole() if is_whole else histogram.best(value_range(node))
        return self._grids[node].centred() if self._is_symmetric else self._grids[node]

    def _suits(self, x: Node) -> bool:
        histogram = self._measured.histogram(x)
        if x.rank > _HIGHEST_RANK or not histogram.fits_integers:
            return False
        return self._is_forced or histogram.coarseness(self.grid(x)) <= _COARSEST

    def _clamp_of(self, node: Node, region: Graph) -> Node | None:
        if node.op not in _TAKE_A_CLAMP or region.uses[node] > 1:
            return None
        return next((x for x in region.readers[node] if x.op in (ops.relu, ops.relu6)), None)

    def _has_kernel(self, node: Node, region: Graph) -> bool:
        if node.op not in self._kernels or node.dtype != F32 or not _variables(node):
            return False
        if node in self._exempt or (node.op in PRODUCTS and not is_constant(node.inputs[2])):
            return False
        if node.op is ops.pad and node.inputs[1].op is not CONSTANT:
            return False
        operands = [x for x in float_operands(node) if self._clamp_of(x, region) is not node]
        return all(map(self._suits, [*operands, self._clamp_of(node, region) or node]))

    def _choose(self, region: Graph) -> None:
        """The products, and what follows from them.

        Arithmetic far from any product, such as that of positions, keeps its precision.
        """
        delicate: set[Node] = set()
        able: set[Node] = set()
        for node in reversed(region.nodes):
            variables = _variables(node)
            if node.op in _DELICATE:
                delicate.update(variables[-1:])
            elif node in delicate:
                if len(set(variables)) == 1 and node.op not in PRODUCTS and not _is_square(node):
                    delicate.update(variables)
            elif node.type and self._has_kernel(node, region):
                able.add(node)
        for node in filter(able.__contains__, region.nodes):
            follows = self.nodes.intersection(node.inputs) and not _is_square(node)
            if self._is_forced or follows or node.op in (*PRODUCTS, ops.matmul):
                self.nodes.add(node)
        for node in region.nodes:
            if node in self.nodes:
                self._settle(node, region)

    def _settle(self, node: Node, region: Graph) -> None:
        clamp = self._clamp_of(node, region)
        if clamp in self.nodes:
            self.clamped.add(node)
        elif not all(x in self.clamped or self._suits(x) for x in (node, *float_operands(node))):
            self.nodes.remove(node)  # it counted on a neighbour that stays in float
        elif node.op in _FIXED:
            self._grids[node] = _FIXED[node.op]
        elif _keeps_grid(node) and node.op is not ops.pad:
            self._grids[node] = self.grid(node.inputs[0])
