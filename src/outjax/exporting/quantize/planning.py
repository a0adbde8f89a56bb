"""Choosing which operators of a calibrated graph work in integers."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

# These magnify an error near zero, which is where a small variance or energy would be rounded to.
_DELICATE = "sqrt", "rsqrt", "log", "div", "reciprocal"


class Step(NamedTuple):
    """An operator of either format."""

    name: str
    variables: Sequence[Hashable]  # its float inputs that are not constants, in order
    outputs: Sequence[Hashable]
    is_product: bool  # a convolution or a matrix product
    has_kernel: bool  # an integer one, and ranges that suit it

    @property
    def is_square(self) -> bool:
        """A square needs twice the bits of its operand."""
        name, variables = self.name.lower(), self.variables
        return name == "square" or (name == "mul" and len(variables) > len(set(variables)))


def integer_steps(steps: Sequence[Step], results: Collection[Hashable]) -> set[int]:
    """The indices of the products, of what only feeds them, and of what follows from them.

    Arithmetic far from any product, such as that of positions, keeps its precision.
    """
    readers: dict[Hashable, set[int]] = defaultdict(set)
    delicate: set[Hashable] = set()
    able: set[int] = set()
    chosen: set[int] = set()
    for index, step in reversed(list(enumerate(steps))):
        if step.name.lower() in _DELICATE:
            delicate.update(step.variables[-1:])
        elif delicate.intersection(step.outputs):
            if len(set(step.variables)) == 1 and not (step.is_product or step.is_square):
                delicate.update(step.variables)
        elif step.has_kernel and not step.is_square:
            able.add(index)
            followers = set().union(*(readers[output] for output in step.outputs))
            is_result = any(output in results for output in step.outputs)
            if step.is_product or (followers and followers <= chosen and not is_result):
                chosen.add(index)
        for variable in step.variables:
            readers[variable].add(index)

    integers: set[Hashable] = set()
    for index, step in enumerate(steps):
        if index in chosen or (index in able and integers.intersection(step.variables)):
            chosen.add(index)
            integers.update(step.outputs)
    return chosen
