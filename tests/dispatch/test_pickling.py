import operator
import os
import pickle
import subprocess
import sys

import outjax

SCRIPT = """
import multiprocessing
import jax.numpy as jnp
import joblib
import outjax

@outjax.jit(static_argnums=1, native=True)
def power(x, n=2):
    return jnp.asarray(x) ** n

def plain(x):
    return x + 1

if __name__ == "__main__":
    functions = [power, outjax.jit(plain)]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print([int(y) for f in functions for y in pool.map(f, [2, 3])])
    functions.append(outjax.jit(lambda x: -power(x, 3)))
    tasks = (joblib.delayed(f)(3) for f in functions)
    print([*map(int, joblib.Parallel(2)(tasks))])
"""


def test_a_scripts_functions_go_to_workers_that_share_a_cache(tmp_path):
    (tmp_path / "main.py").write_text(SCRIPT)
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(
        [sys.executable, tmp_path / "main.py"], capture_output=True, text=True, env=environment
    )
    assert done.stdout.splitlines() == ["[4, 9, 3, 4]", "[9, 4, -27]"], done.stderr
    assert [path.suffix for path in (tmp_path / "cache/outjax").iterdir()] == [".npz"] * 3


def test_a_process_keeps_one_copy_and_outlives_the_original():
    data = pickle.dumps(outjax.jit(operator.neg))
    assert pickle.loads(data) is pickle.loads(data)
    assert pickle.loads(data)(2) == -2
