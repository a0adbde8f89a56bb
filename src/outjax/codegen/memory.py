"""Buffers, and the plan that packs them into one block of scratch memory."""

from dataclasses import dataclass

import numpy as np

from outjax.codegen.assembly import Code

ALIGNMENT = 64
SLOT_BYTES = 8


@dataclass(eq=False)
class Buffer:
    """Its address is written last, so a scratch buffer can still become a result."""

    name: str
    nbytes: int
    born: int = 0
    last_used: int = 0
    address: str | None = None  # an instruction; None for scratch memory
    constant: np.ndarray | None = None


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def aligned_copy(array: np.ndarray) -> np.ndarray:
    """A flat copy that no vector load finds split across cache lines."""
    block = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    copy = block[-block.ctypes.data % ALIGNMENT :][: array.nbytes].view(array.dtype)
    copy.reshape(array.shape)[...] = array
    return copy


class Memory:
    """A kernel gets a table with a slot for each argument and result, and its scratch block.

    A slot holds the address of an array, or an argument itself if that fits.
    """

    def __init__(self, code: Code) -> None:
        self.code = code
        self.buffers: list[Buffer] = []

    def allocate(self, nbytes: int) -> Buffer:
        now = len(self.code.lines)
        self.buffers.append(Buffer(self.code.fresh_name(), nbytes, now, now))
        return self.buffers[-1]

    def argument(self, slot: int, nbytes: int) -> Buffer:
        buffer = self.allocate(nbytes)
        self.bind(buffer, slot, by_value=nbytes <= SLOT_BYTES)
        return buffer

    def bind(self, buffer: Buffer, slot: int, *, by_value: bool = False) -> None:
        place = f"getelementptr i8, ptr %table, i64 {slot * SLOT_BYTES}"
        buffer.address = f"{buffer.name} = {place}"
        if not by_value:
            buffer.address = (
                f"{buffer.name}.slot = {place}\n{buffer.name} = load ptr, ptr {buffer.name}.slot"
            )

    def constant(self, array: np.ndarray) -> Buffer:
        buffer = self.allocate(array.nbytes)
        buffer.constant = aligned_copy(array)
        buffer.address = f"{buffer.name} = inttoptr i64 {buffer.constant.ctypes.data} to ptr"
        return buffer

    def _death(self, buffer: Buffer) -> int:
        """A buffer from outside a loop that uses it is needed on every trip."""
        ends = (last for first, last in self.code.loops if buffer.born < first <= buffer.last_used)
        return max(buffer.last_used, *ends, 0)

    def plan(self) -> int:
        """Give each scratch buffer the lowest place that is free all its life. Returns the size."""
        live: list[tuple[int, int, int]] = []
        size = 0
        for buffer in self.buffers:
            if buffer.address is not None:
                continue
            live = sorted(place for place in live if place[2] >= buffer.born)
            offset = 0
            for start, end, _ in live:
                if offset + buffer.nbytes <= start:
                    break
                offset = max(offset, end)
            live.append((offset, offset + aligned(buffer.nbytes), self._death(buffer)))
            size = max(size, live[-1][1])
            buffer.address = f"{buffer.name} = getelementptr i8, ptr %scratch, i64 {offset}"
        return size
