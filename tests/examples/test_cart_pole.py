import sys
from pathlib import Path

import jax
import numpy as np

from conformance.toolchains import shell
from examples.cart_pole import controller


def test_the_control_loop_builds_and_follows_jax(tmp_path):
    options = [f"-DPython3_EXECUTABLE={sys.executable}", "-DCMAKE_BUILD_TYPE=Debug"]
    shell(["cmake", *options, Path(controller.__file__).parent], tmp_path)
    shell(["cmake", "--build", "."], tmp_path)
    rows = np.loadtxt(shell(["./balance"], tmp_path).splitlines(), delimiter=",", skiprows=1)

    def tick(carry, _):
        state, plan = carry
        force, plan = controller.control(state, 1.0, plan).values()
        return (controller.simulate(state, force), plan), (state, force)

    start = np.float32([0, 0.1, 0, 0]), np.zeros(controller.HORIZON, np.float32)
    _, history = jax.lax.scan(tick, start, length=300)
    np.testing.assert_allclose(rows[:, 1:], np.column_stack(history), atol=2e-3)
    np.testing.assert_allclose(rows[-1, 1:], [1, 0, 0, 0, 0], atol=0.01)
