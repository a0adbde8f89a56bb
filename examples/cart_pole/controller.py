"""Model-predictive control of a cart-pole, exported to C.

    python controller.py cart_pole.c

CMakeLists.txt runs that, and builds the result into the control loop of main.cpp.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import outjax

CART_MASS, POLE_MASS, POLE_LENGTH, GRAVITY = 1.0, 0.1, 0.5, 9.81
PERIOD = 0.02  # seconds
HORIZON = 60  # periods
LARGEST_FORCE = 15.0  # newtons
STATE_COST = np.diag(np.float32([5, 10, 1, 0.1]))
FORCE_COST = 0.05


def rate(state, force):
    _, angle, speed, spin = state
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    pull = POLE_MASS * sin * (POLE_LENGTH * spin**2 - GRAVITY * cos)
    acceleration = (force + pull) / (CART_MASS + POLE_MASS * sin**2)
    return jnp.stack(
        [speed, spin, acceleration, (GRAVITY * sin - acceleration * cos) / POLE_LENGTH]
    )


def simulate(state, force):
    """The state one period later: position, angle from upright, and their rates."""
    return state + PERIOD * rate(state + PERIOD / 2 * rate(state, force), force)


def control(state, target, plan):
    """The force that moves the cart to `target` with the pole upright.

    Each call improves the plan of forces by one iteration of iLQR. Start it at zero.
    """
    goal = jnp.zeros(4).at[0].set(target)

    def predict(x, u):
        return simulate(x, u), x

    end, states = jax.lax.scan(predict, state, plan)
    a, b = jax.vmap(jax.jacfwd(simulate, (0, 1)))(states, plan)

    def backward(value, stage):
        (slope, curvature), (a, b, x, u) = value, stage
        q_x, q_u = STATE_COST @ (x - goal) + a.T @ slope, FORCE_COST * u + b @ slope
        q_ux, q_uu = b @ curvature @ a, FORCE_COST + b @ curvature @ b
        change, gain = -q_u / q_uu, -q_ux / q_uu
        q_xx = STATE_COST + a.T @ curvature @ a
        return (q_x + q_ux * change, q_xx + jnp.outer(q_ux, gain)), (change, gain)

    last = 10 * STATE_COST @ (end - goal), 10 * STATE_COST
    _, (changes, gains) = jax.lax.scan(backward, last, (a, b, states, plan), reverse=True)

    def forward(x, stage):
        predicted, u, gain = stage
        u = jnp.clip(u + gain @ (x - predicted), -LARGEST_FORCE, LARGEST_FORCE)
        return simulate(x, u), u

    _, forces = jax.lax.scan(forward, state, (states, plan + changes, gains))
    return {"force": forces[0], "next_plan": jnp.append(forces[1:], forces[-1])}


def main(path):
    state, plan = np.float32([0, 0.05, 0, 0]), np.zeros(HORIZON, np.float32)
    functions = {"control": control, "simulate": simulate}
    examples = {"control": (state, np.float32(0.5), plan), "simulate": (state, np.float32(1))}
    print(outjax.export(functions, examples, path))


if __name__ == "__main__":
    main(*sys.argv[1:])
