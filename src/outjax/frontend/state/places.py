"""The mutable places that a function can reach: attributes, entries, closure cells and globals."""

import collections
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from outjax.frontend.boundary import parameter_names
from outjax.frontend.sources import is_users
from outjax.frontend.state import libraries

ABSENT: Any = object()
_MOST_HOLDERS = 500_000  # a closure may also reach a whole data set, which lies furthest out
_ATOMS = (str, bytes, int, float, complex, type(None), np.ndarray, np.generic, jax.Array)

Path = tuple[str, ...]
Entries = dict[Any, Any]


@dataclass(eq=False)
class Holder:
    """Some places, by key. `update` deletes those that it is given `ABSENT` for."""

    entries: Callable[[], Entries]
    update: Callable[[Entries], None]
    path: Path
    owner: Any  # the object that it is part of, through any lists and dicts
    of_attributes: bool = False

    @functools.cached_property
    def in_model(self) -> bool:
        return libraries.is_model_part(self.owner)

    def path_to(self, key: Any) -> Path:
        hidden = self.of_attributes and libraries.is_plumbing(self.owner, key)
        return self.path if hidden else (*self.path, str(key))


class Place(NamedTuple):
    holder: Holder
    key: Any


def _of_dict(mapping: dict, keys: Iterable[str] | None = None) -> tuple[Callable, Callable]:
    # A subclass may track or refuse changes, as Keras's do.
    base = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict

    def entries() -> Entries:
        if keys is None:
            return dict(base.items(mapping))
        return {key: mapping[key] for key in keys if key in mapping}

    def update(changes: Entries) -> None:
        for key, value in changes.items():
            if value is ABSENT:
                base.__delitem__(mapping, key)
            else:
                base.__setitem__(mapping, key, value)

    return entries, update


def _of_sequence(items: Any) -> tuple[Callable, Callable]:
    base: Any = list if isinstance(items, list) else collections.deque

    def update(changes: Entries) -> None:
        merged = sorted((dict(enumerate(items)) | changes).items(), key=lambda entry: entry[0])
        base.clear(items)
        base.extend(items, [value for _, value in merged if value is not ABSENT])

    return lambda: dict(enumerate(items)), update


def _of_descriptors(slots: Mapping[str, tuple[Any, Any]]) -> tuple[Callable, Callable]:
    """For `__slots__` and closure cells, each given as its descriptor and its object."""

    def read(descriptor: Any, instance: Any) -> Any:
        try:
            return descriptor.__get__(instance)
        except (AttributeError, ValueError):
            return ABSENT

    def entries() -> Entries:
        return {key: x for key, slot in slots.items() if (x := read(*slot)) is not ABSENT}

    def update(changes: Entries) -> None:
        for key, value in changes.items():
            descriptor, instance = slots[key]
            if value is ABSENT:
                descriptor.__delete__(instance)
            else:
                descriptor.__set__(instance, value)

    return entries, update


def _slots_of(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for const in code.co_consts:
        if isinstance(const, types.CodeType):
            yield from _names_in(const)


def _is_users_module(module: Any) -> bool:
    file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    return is_users(file) if file else getattr(module, "__name__", None) == "__main__"


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is None or _is_users_module(module)


@dataclass
class Reach:
    """What lies within reach of some values, the nearest first."""

    holders: list[Holder] = field(default_factory=list)
    dicts: list[Holder] = field(default_factory=list)  # those that are whole, ordinary dicts
    refs: dict[int, tuple[Path, Any]] = field(default_factory=dict)  # a path and an owner, by id
    stand_ins: dict[Place, Any] = field(default_factory=dict)  # for hijax variables
    trace_marks: list[Place] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._pending: collections.deque[tuple[Any, Path, Any]] = collections.deque()
        self._seen: dict[Any, Any] = {}
        self._plain: dict[int, Any] = {}

    def explore(self, roots: Iterable[tuple[Any, Path]]) -> "Reach":
        self._pending.extend((value, path, None) for value, path in roots)
        while self._pending and len(self.holders) < _MOST_HOLDERS:
            value, path, owner = self._pending.popleft()
            if self._is_new(id(value), value):
                self._visit(value, path, owner)
        return self

    def _is_new(self, identity: Any, value: Any) -> bool:
        if identity in self._seen:
            return False
        self._seen[identity] = value  # kept, so that no id is used twice
        return True

    def _follow(self, value: Any, path: Path, owner: Any = None) -> None:
        if type(value) is jax.Ref or not issubclass(type(value), _ATOMS):
            self._pending.append((value, path, owner))

    def _hold(self, access: tuple, path: Path, owner: Any, of_attributes: bool = False) -> Holder:
        holder = Holder(access[0], access[1], path, owner, of_attributes)
        self.holders.append(holder)
        for key, value in holder.entries().items():
            if issubclass(type(value), _ATOMS):
                continue
            if libraries.is_trace_mark(value):
                self.trace_marks.append(Place(holder, key))
                continue
            if (plain := self._plain.get(id(value), libraries.without_hijax(value))) is not value:
                self.stand_ins[Place(holder, key)] = self._plain[id(value)] = plain
            self._follow(plain, holder.path_to(key), owner)
        return holder

    def _visit(self, value: Any, path: Path, owner: Any) -> None:
        kind = type(value)
        if kind is jax.Ref:
            self.refs[id(value)] = path, owner
        elif issubclass(kind, dict):
            self.dicts.append(self._hold(_of_dict(value), path, owner))
        elif issubclass(kind, list | collections.deque):
            self._hold(_of_sequence(value), path, owner)
        elif issubclass(kind, tuple):
            for key, item in zip(getattr(kind, "_fields", range(len(value))), value):
                self._follow(item, (*path, str(key)), owner)
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif kind is types.MethodType:
            self._follow(value.__self__, path)
            self._follow(value.__func__, path)
        elif issubclass(kind, functools.partial):
            self._follow(value.func, path)
            for name, argument in zip(parameter_names(value.func), value.args):
                self._follow(argument, (*path, name))
            self._follow(value.keywords, path)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif (
            kind is types.SimpleNamespace or libraries.is_model_part(value) or _is_users_class(kind)
        ):
            self._visit_object(value, path)
        elif callable(value):  # such as what `jax.jit` gives
            self._follow(getattr(value, "__dict__", {}).get("__wrapped__"), path)

    def _visit_object(self, value: Any, path: Path) -> None:
        path = (name,) if (name := libraries.own_name(value)) else path
        if type(value).__dictoffset__:
            self._hold(_of_dict(object.__getattribute__(value, "__dict__")), path, value, True)
        if slots := _slots_of(type(value)):
            access = _of_descriptors({name: (slot, value) for name, slot in slots.items()})
            self._hold(access, path, value, True)
        self._follow(type(value), ())

    def _visit_class(self, kind: type) -> None:
        """Its methods may name globals."""
        for base in filter(_is_users_class, kind.__mro__):
            for member in vars(base).values():
                if isinstance(member, types.FunctionType):
                    self._follow(member, ())

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        contents = vars(types.CellType)["cell_contents"]
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        if not is_users(code.co_filename):
            # A wrapper, such as `jax.vmap` makes.
            access = _of_descriptors({name: (contents, cell) for name, cell in cells.items()})
            for value in access[0]().values():
                if callable(value):
                    self._follow(value, ())
                elif type(value) is tuple:  # the arguments of `nnx.cached_partial`
                    self._follow(tuple(filter(libraries.is_model_part, value)), ("args",))
            return
        fresh = {name: (contents, x) for name, x in cells.items() if self._is_new(id(x), x)}
        self._hold(_of_descriptors(fresh), (), None)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._follow(default, ())
        names = list(dict.fromkeys(_names_in(code)))
        modules = filter(_is_users_module, map(function.__globals__.get, names))
        for scope in (function.__globals__, *map(vars, modules)):
            keys = [name for name in names if self._is_new((id(scope), name), scope)]
            self._hold(_of_dict(scope, keys), (), None)
