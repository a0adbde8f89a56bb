"""Memory and threads: bounds, leaks, shared scratch memory, and the hot path itself."""

import ctypes
import gc
import mmap
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import outjax
from outjax import ops
from outjax.codegen import Generator, generate_loops, native
from outjax.dispatch import calling
from outjax.frontend import trace_graph
from outjax.ir import Type
from tests.support import assert_same, normal


@pytest.mark.parametrize("index", [-(2**31), -1, 4, 2**31 - 1])
def test_partial_ops_stay_in_bounds_without_their_guards(index):
    def unguarded(x, i):
        return [
            ops.lookup(x, jnp.stack([i, i]), axis=0),
            ops.dynamic_slice(x, i, sizes=(2,)),
            ops.dynamic_update_slice(x, x[:2], i),
            ops.scatter_rows(x, i[None], x[:1], combine="set"),
            ops.div(i, i * 0) + ops.rem(i, i * 0 - 1),
        ]

    fenced = np.array([-1] * 8 + [1, 2, 3, 4] + [-1] * 8, np.int32)
    x, i = fenced[8:12], np.array(index, np.int32)
    types = [Type.of(x), Type.of(i)]
    graph = trace_graph(unguarded, types)
    machine = native.host().machine
    plan = Generator(machine).plan(graph, types, [node.type for node in graph.outputs])
    listing = generate_loops(plan, machine)
    code = native.link(native.compile_program(listing))
    arguments = ((x.dtype, x.nbytes), (i.dtype, i.nbytes))
    results = tuple((node.dtype, node.shape) for node in graph.outputs)
    specification = calling.Specification(
        code.address, listing.scratch_bytes, False, arguments, results, list, None, code
    )
    *found, _ = calling.kernel_caller(specification)(x, i)
    assert [y.tolist() for y in found] == [[4, 4], [3, 4], [1, 2, 1, 2], [1, 2, 3, 1]]


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("shape", [(1, 3), (3, 7), (2, 21)])
def test_vectors_read_nothing_past_either_end(shape, dtype):
    def fn(x):
        return x + 1, x[:, ::-1], x.T * 2, x.max(0), x.max(1), x @ x.T

    pages = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), dtype).reshape(3, -1)
    for fence in pages[::2]:
        address, size = ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(fence.nbytes)
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0
    pages[1] = np.arange(pages.shape[1]) % 5
    fast, reference, size = outjax.jit(fn), jax.jit(fn), np.prod(shape)
    for x in (pages[1, :size].reshape(shape), pages[1, -size:].reshape(shape)):
        assert_same(fast(x), reference(x.copy()))


def test_threads_share_no_scratch_memory():
    traces = []

    @outjax.jit
    def settle(x, steps):
        traces.append(None)
        return lax.fori_loop(0, steps, lambda _, y: jnp.roll(y, 1) + 1, x) * 2

    def work(start):
        x = np.full(500, start, np.float64)
        return all((settle(x, 2000) == 2 * (start + 2000)).all() for _ in range(50))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))
    assert len(traces) == 1


def test_a_million_calls_leak_nothing():
    fast = outjax.jit(lambda x, tree, n: {"y": (x * tree["a"], n)}, static_argnums=2)
    x, strided, on_device, scale = normal(5), normal(10)[::2], jnp.ones(5), float("2.5")

    def calls(count):
        for _ in range(count):
            fast(x, {"a": scale}, 1)
        for _ in range(count // 100):
            fast(strided, {"a": on_device}, n=2)
            try:  # noqa: SIM105
                fast(x, {"a": 2**40}, 1)
            except OverflowError:
                pass

    def references():
        gc.collect()
        return [*map(sys.getrefcount, (x, strided, on_device, scale, x.dtype))]

    calls(1000)
    counts, blocks = references(), sys.getallocatedblocks()
    calls(1_000_000)
    assert references() == counts
    assert sys.getallocatedblocks() - blocks < 1000
    tracemalloc.start()
    calls(20_000)
    gc.collect()
    still_held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert still_held < 10_000


def test_a_dropped_function_is_collected():
    fast = outjax.jit(lambda x: x + 1)
    fast(1.0)
    reference = weakref.ref(fast)
    del fast
    gc.collect()
    assert reference() is None


def test_a_repeated_call_runs_no_python():
    fast = outjax.jit(lambda x, tree, *, n: [x * tree["a"][0], n], static_argnames="n")
    calls = [(normal(3), {"a": (2.0, None)}), (jnp.ones(4), {"a": [np.int8(2) + np.zeros(4)]})]
    frames = []
    for profiler in (None, lambda frame, event, _: event == "call" and frames.append(frame)):
        sys.setprofile(profiler)
        for args in calls:
            fast(*args, n=1)
        sys.setprofile(None)
    assert frames == []


def test_closed_over_arrays_are_read_when_traced():
    weights = np.ones(40, np.float32)
    fast = outjax.jit(lambda x: x * weights)
    fast(1.0)
    weights[:] = 0
    assert fast(1.0).sum() == 40


def test_a_scalar_result_is_never_overwritten_while_it_can_be_reached():
    fast = outjax.jit(lambda x: x * 2)
    kept = [fast(1.0), fast(2.0)[None], memoryview(fast(3.0)), jnp.asarray(fast(4.0))]
    fast(5.0).flags.writeable = False
    later = [fast(float(n)) for n in range(7, 10)]
    assert [np.asarray(x).item() for x in (*kept, *later)] == [2, 4, 6, 8, 14, 16, 18]
    assert all(x.flags.writeable for x in later)
