"""The loop IR's printer, and the faults that its verifier must catch."""

import jax.numpy as jnp
import pytest

from outjax.codegen import generate_loops
from outjax.codegen import machine as machines
from outjax.codegen.loops.ir import For, Store, walk
from outjax.codegen.loops.printer import format_program
from outjax.codegen.loops.verifier import verify_program
from tests.codegen.test_large_kernels import plan_of
from tests.support import normal


@pytest.fixture
def program():
    return generate_loops(plan_of(lambda x: jnp.sum(x * x), normal(4096)), machines.AVX2)


def first(program, kind):
    return next(s for s in walk(program.functions()[0].body) if isinstance(s, kind))


def test_the_printer_shows_loops_state_and_vectors(program):
    text = format_program(program)
    for part in ("scratch: ", "in range(0, ", ") with %", "f32x8 = ", "yield %"):
        assert part in text


def write_an_input(program):
    first(program, Store).buffer = program.inputs[0]


def write_past_the_end(program):
    first(program, Store).offset = 1


def leak_from_a_loop(program):
    first(program, Store).value = first(program, For).body.yields[0]


def drop_a_state(program):
    first(program, For).body.yields = ()


@pytest.mark.parametrize(
    "damage, message",
    [
        (write_an_input, "read-only"),
        (write_past_the_end, "element 1 of a buffer of 1"),
        (leak_from_a_loop, "where it is not defined"),
        (drop_a_state, "state changes"),
    ],
)
def test_the_verifier_refuses(program, damage, message):
    verify_program(program)
    damage(program)
    with pytest.raises(TypeError, match=message):
        verify_program(program)
