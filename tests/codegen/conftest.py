import dataclasses

import pytest

from outjax.codegen import machine as machines
from outjax.codegen import native
from outjax.codegen.loops.verifier import verify_program

MACHINES = [machines.AVX512, machines.AVX2, machines.NEON, machines.SSE2, machines.SCALAR]
MACHINES += [dataclasses.replace(machines.CORTEX_M, index=machines.SCALAR.index)]


def pytest_addoption(parser):
    parser.addoption("--every-machine", action="store_true", help="instead of one for each test")


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("--every-machine", False):
        metafunc.parametrize("machine", MACHINES, ids=lambda m: m.name, indirect=True)


@pytest.fixture(autouse=True)
def machine(request, monkeypatch):
    """LLVM runs any machine's schedules here, so the tests take the machines in turn."""
    chosen = getattr(request, "param", MACHINES[sum(request.node.name.encode()) % len(MACHINES)])
    host, compile_program = native.host()._replace(machine=chosen), native.compile_program

    def verified(program):
        verify_program(program)
        return compile_program(program)

    monkeypatch.setattr(native, "host", lambda: host)
    monkeypatch.setattr(native, "compile_program", verified)
    return chosen
