"""Calling a model with given values in its variables, and noting which it changes."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outjax.errors import TraceError
from outjax.frontend.boundary import Leaf, choose_names, path_names
from outjax.frontend.state import libraries, refs
from outjax.frontend.state.places import ABSENT, Entries, Holder, Path, Place, Reach
from outjax.frontend.state.returned import write_back

_NUMBERS = (bool, int, float, complex)
_ARRAYS = (*_NUMBERS, np.ndarray, np.generic, jax.Array)
_calls = itertools.count(1)


@dataclass(eq=False)
class Variable:
    """An array that a call may change: a leaf of what some place holds, or a ref."""

    name: str
    initial: Any
    # The model declares it as state. Others, such as a count of draws, matter only if read.
    is_declared: bool
    place: Place | None = None
    leaf: int = 0
    ref: Any = None

    @property
    def is_users_array(self) -> bool:
        """Whether it lies outside any library's objects, and is no mere count in Python."""
        is_outside = self.place is not None and not self.place.holder.in_model
        return is_outside and not isinstance(self.initial, _NUMBERS)

    def leaf_type(self) -> Leaf:
        return Leaf.of(self.initial, f"The variable {self.name}")


@dataclass
class Model:
    """The objects behind some functions. Whatever a call changes in them is put back."""

    reach: Reach
    has_state: bool  # as the user says, so the results may hold the new state
    variables: dict[Any, Variable] = field(default_factory=dict)  # all that a call has assigned
    # Places given arrays that cannot be state, with the reason. They matter only if read.
    misfits: dict[str, str] = field(default_factory=dict)
    returned: set[Holder] = field(default_factory=set)  # those whose next entries are a result

    @classmethod
    def behind(cls, roots: Iterable[tuple[Any, Path]], has_state: bool) -> "Model":
        return cls(Reach().explore(roots), has_state)

    def note_refs(self, jaxpr: Any) -> bool:
        """Whether the jaxpr closes over new refs. Later calls use copies of them."""
        found = [ref for ref in refs.closed_over(jaxpr) if id(ref) not in self.variables]
        for ref in found:
            path, owner = self.reach.refs.get(id(ref), ((), None))
            is_declared = not libraries.only_counts_draws(owner)
            variable = Variable(
                self._distinct(".".join(path) or "ref"), ref[...], is_declared, ref=ref
            )
            self.variables[id(ref)] = variable
        return bool(found)

    def call(
        self, thunk: Callable[[], Any], state: Mapping[Variable, Any]
    ) -> tuple[Any, dict[Variable, Any]]:
        """The result of `thunk` while the variables hold `state`, and what they hold after it."""
        held = {variable: x for variable, x in state.items() if variable.place}

        def run() -> tuple[Any, list[Any]]:
            with self._opened(held) as update:
                result = thunk()
                if self.has_state:
                    result, updates = write_back(result, self.reach.dicts)
                    for holder, entries in updates.items():
                        update(holder, entries)
                        self.returned.add(holder)
                return result, [_leaves_at(variable.place)[variable.leaf] for variable in held]

        # A trace that JAX has cached would hold the variables' old values as constants.
        with _trace_number()(next(_calls)) if held else contextlib.nullcontext():
            in_refs = {id(v.ref): v for v in self.variables.values() if v.ref is not None}
            if not in_refs:
                result, values = run()
                return result, dict(zip(held, values))
            starts = {identity: state.get(v, v.initial) for identity, v in in_refs.items()}
            (result, values), finals = refs.with_other_refs(run, starts)
        changed = {in_refs[identity]: x for identity, x in finals.items()} | dict(zip(held, values))
        return result, {variable: changed.get(variable, x) for variable, x in state.items()}

    @contextlib.contextmanager
    def _opened(self, held: Mapping[Variable, Any]) -> Iterator[Callable[[Holder, Entries], None]]:
        """Lets this trace change the model, and undoes that. Gives a way to change it too."""
        originals = {holder: holder.entries() for holder in self.reach.holders}
        touched: set[Holder] = set()

        def update(holder: Holder, entries: Entries) -> None:
            touched.add(holder)
            holder.update(entries)

        try:
            for place, value in self._stand_ins(originals):
                update(place.holder, {place.key: value})
            befores = originals | {holder: holder.entries() for holder in touched}
            for place, variables in _by_place(held).items():
                leaves, tree = jax.tree.flatten(place.holder.entries()[place.key])
                for variable in variables:
                    leaves[variable.leaf] = held[variable]
                update(place.holder, {place.key: jax.tree.unflatten(tree, leaves)})
            yield update
            changes = {
                Place(holder, key): _flattened(new)
                for holder, before in befores.items()
                for key, new in self._changes(holder, before, touched).items()
            }
        finally:
            for holder, original in originals.items():
                if keys := self._changes(holder, original, touched):
                    holder.update({key: original.get(key, ABSENT) for key in keys})
        for place, new in changes.items():
            self._note(place, befores[place.holder].get(place.key, ABSENT), *new)

    def _stand_ins(self, originals: Mapping[Holder, Entries]) -> Iterator[tuple[Place, Any]]:
        yield from self.reach.stand_ins.items()
        for place in self.reach.trace_marks:
            yield place, type(originals[place.holder][place.key])()
        for holder, entries in originals.items():
            # NNX would change a NumPy array in place.
            if libraries.is_nnx_variable(holder.owner) and not libraries.is_weight(holder.owner):
                for key, value in entries.items():
                    if isinstance(value, np.ndarray):
                        with jax.ensure_compile_time_eval():
                            array = jnp.asarray(value)
                        yield Place(holder, key), array

    def _note(self, place: Place, old: Any, leaves: Sequence[Any], tree: Any) -> None:
        holder, owner = place.holder, place.holder.owner
        path = holder.path_to(place.key)
        if old is ABSENT and any(map(libraries.is_keras_variable, leaves)):
            raise TraceError(
                f"The Keras layer {owner.name} is not built, so it has no weights yet.\n"
                "  Call the model once, or load its weights, before the export."
            )
        olds, old_tree = jax.tree.flatten_with_path(old)
        if old is ABSENT or old_tree != tree:
            if any(map(_is_traced, leaves)):
                self.misfits[".".join(path)] = "has no initial value of the same structure"
            return
        in_nnx = libraries.is_nnx_variable(owner) or libraries.is_nnx_module(owner)
        # Libraries keep counts and flags of their own, and `jax.jit` lets a function keep some.
        numbers_count = in_nnx or (self.has_state and not holder.in_model)
        for index, ((keys, before), after) in enumerate(zip(olds, leaves)):
            name = ".".join((*path, *path_names(keys)))
            if isinstance(before, _NUMBERS) and isinstance(after, _NUMBERS):
                assigned = numbers_count and before != after
            else:
                assigned = after is not before and (_is_traced(after) or isinstance(after, _ARRAYS))
            if not assigned or (place, index) in self.variables:
                continue
            if isinstance(before, _NUMBERS) and libraries.is_nnx_module(owner):
                raise TraceError(
                    f"The model changes {name}, which is a Python number and so is fixed in a file."
                    "\n  Hold it in an nnx.Variable."
                )
            if isinstance(before, _ARRAYS):
                is_declared = holder.in_model and not libraries.only_counts_draws(owner)
                is_declared |= holder in self.returned
                name = self._distinct(name)
                self.variables[place, index] = Variable(name, before, is_declared, place, index)
            else:
                self.misfits[name] = "has no initial value that is an array"

    def _distinct(self, name: str) -> str:
        return choose_names([name], None, "state", [x.name for x in self.variables.values()])[0]

    def _changes(self, holder: Holder, before: Entries, touched: set[Holder]) -> Entries:
        """The entries that differ and are to be put back. Some outside a model are the user's."""
        now = holder.entries()
        changed = {key: x for key, x in now.items() if x is not before.get(key, ABSENT)}
        changed |= dict.fromkeys(before.keys() - now.keys(), ABSENT)
        if not changed or self.has_state or holder.in_model or holder in touched:
            return changed
        traced = any(_is_traced(leaf) for x in changed.values() for leaf in _flattened(x)[0])
        return changed if traced else {}


@functools.cache
def _trace_number() -> Any:
    return jax.make_user_context(0)


def _by_place(variables: Iterable[Variable]) -> dict[Place, list[Variable]]:
    groups: dict[Any, list[Variable]] = {}
    for variable in variables:
        groups.setdefault(variable.place, []).append(variable)
    return groups


def _flattened(value: Any) -> tuple[list[Any], Any]:
    try:
        return jax.tree.flatten(value)
    except (TypeError, ValueError):  # such as a used-up Equinox state, or keys with no order
        return [], None


def _leaves_at(place: Any) -> list[Any]:
    return jax.tree.leaves(place.holder.entries()[place.key])


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) or jax.export.is_symbolic_dim(value)
