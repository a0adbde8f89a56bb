"""Dropping the values that nothing uses, and the stores that nothing loads."""

from collections import defaultdict

from outjax.codegen.loops.ir import (
    Block,
    Buffer,
    Call,
    For,
    Function,
    If,
    Prefetch,
    Program,
    Statement,
    Storage,
    Store,
    Value,
    While,
    blocks_of,
    operands_of,
)

_ANYWHERE = -1


class _Liveness:
    """Goes backwards, and round a loop again only if that may revive a store."""

    def __init__(self) -> None:
        self.live: set[Statement] = set()
        self._read: dict[Buffer, set[int]] = defaultdict(set)
        self._skipped: list[Store] = []

    def _is_read(self, store: Store) -> bool:
        if store.buffer.storage is not Storage.SCRATCH:
            return True
        read = self._read.get(store.buffer)
        if not read or store.index is not None or _ANYWHERE in read:
            return bool(read)
        return not read.isdisjoint(range(store.offset, store.offset + store.value.lanes))

    def block(self, block: Block, *, yields: bool = True) -> bool:
        """Whether anything in it is live."""
        live, found = self.live, False
        live.update(block.yields if yields else ())
        for statement in reversed(block.statements):
            if type(statement) is Value:
                if statement in live:
                    live.update(statement.args)
                    if statement.op == "load":
                        self._note_load(statement)
            elif self._statement(statement):
                live.add(statement)
                live.update(operands_of(statement))
                found = found or not isinstance(statement, Prefetch)
        return found

    def _blocks(self, statement: Statement, *, yields: bool) -> bool:
        return sum(self.block(x, yields=yields) for x in reversed(blocks_of(statement))) > 0

    def _note_load(self, load: Value) -> None:
        buffer, offset = load.attr
        self._read[buffer].update([_ANYWHERE] if load.args else range(offset, offset + load.lanes))

    def _statement(self, statement: Statement) -> bool:
        match statement:
            case Store():
                if not (is_read := self._is_read(statement)):
                    self._skipped.append(statement)
                return is_read
            case If():
                used = not self.live.isdisjoint(statement.results)
                return self._blocks(statement, yields=used) or used
            case For() | While():
                return self._loop(statement)
            case Call(function=function, buffers=buffers):
                for buffer in buffers:
                    self._read[buffer].add(_ANYWHERE)
                return self.block(function.body)
        return True

    def _loop(self, loop: For | While) -> bool:
        first = len(self._skipped)
        used = isinstance(loop, While) or not self.live.isdisjoint(loop.results)
        while True:
            del self._skipped[first:]
            found = self._blocks(loop, yields=used)
            if found and not used and isinstance(loop, For) and loop.carried:
                used = True
            elif not any(map(self._is_read, self._skipped[first:])):
                return found or used


def _sweep(block: Block, live: set[Statement], done: set[Function]) -> None:
    block.statements = [statement for statement in block.statements if statement in live]
    for statement in block.statements:
        if isinstance(statement, If) and live.isdisjoint(statement.results):
            statement.results = statement.on_true.yields = statement.on_false.yields = ()
        if isinstance(statement, Call) and statement.function not in done:
            done.add(statement.function)
            _sweep(statement.function.body, live, done)
        elif type(statement) is not Value:
            for inner in blocks_of(statement):
                _sweep(inner, live, done)


def prune(program: Program) -> None:
    liveness = _Liveness()
    liveness.block(program.main.body)
    _sweep(program.main.body, liveness.live, set())
