"""What the page makes of typed and pasted text. Its scripts run in Node."""

import json
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

LIST, WHOLE, MATRIX = ("float32", ["n"]), ("int32", ["n"]), ("float32", ["n", 2])
SCALAR, KEY = ("float32", []), ("uint32", [2], "key")

# The values, or a part of the message.
CASES = [
    (LIST, "1,2,3", [1, 2, 3]),
    (LIST, "1,2,3,\n4,5", [1, 2, 3, 4, 5]),
    (LIST, "\ufeff1\r\n\r\n−2.5\r\n1E+2\r\n", [1, -2.5, 100]),
    (LIST, "1,5\n2\n-0,25", [1.5, 2, -0.25]),
    (LIST, "[1,5\n2,5\n]", [1.5, 2.5]),
    (LIST, "[100 200 300\n 400 500]", [100, 200, 300, 400, 500]),
    (LIST, "1,5\t2,5", [1.5, 2.5]),
    (LIST, "1,5; 2,5", [1.5, 2.5]),
    (LIST, "1.234,5\n2,5", [1234.5, 2.5]),
    (LIST, "1,000.5\n2,000", [1000.5, 2000]),
    (LIST, "1,000,000\n2,000", [1e6, 2000]),
    (LIST, "1,250\n2.5", [1250, 2.5]),
    (LIST, "1\u202f234,5\n7", [1234.5, 7]),
    (LIST, "1,000\n2,500", '"1,000" has a comma that may mark thousands or decimals'),
    (LIST, "1,5\n2.5", '"1,5" has a comma inside'),
    (LIST, "price list\n1,5\n2,5", '"price" is not a number'),
    (LIST, "1 234\n2 345", '"1 234" may be one number or several'),
    (LIST, "1,000", '"1,000" has a comma or space inside'),
    (LIST, "[1,000, 2,000]", '"1,000" has a comma or space inside'),
    (LIST, "0x10", "is not a number"),
    (LIST, "1e39", "too large for float32"),
    (LIST, "5%\n6%", '"5%" is not a number'),
    (LIST, "[1, 2", "not closed"),
    (LIST, " ", "Enter a value"),
    (LIST, repr(jnp.array([1.5, -np.inf])), [1.5, -np.inf]),
    (LIST, repr(jnp.arange(40.0)), [*range(40)]),
    (LIST, str(jnp.arange(3.0)), [0, 1, 2]),
    (LIST, repr([*np.float32([1, 2])]), [1, 2]),
    (LIST, repr([*jnp.arange(2)]), [0, 1]),
    (LIST, "jnp.array([1, 2], dtype=jnp.float32)", [1, 2]),
    (LIST, repr(jnp.arange(2000)), "left out"),
    (LIST, "[[1], [2]]", [1, 2]),
    (WHOLE, "1,000\n25\n2,500", [1000, 25, 2500]),
    (WHOLE, "1,5\n2,5", '"1,5" has a comma inside'),
    (WHOLE, "1.000\n2.000", '"1.000" has a point'),
    (WHOLE, "1. 2.0 1e3", [1, 2, 1000]),
    (WHOLE, "2147483648", "outside -2147483648 to 2147483647"),
    (MATRIX, "1,5\n2,5", [[1, 5], [2, 5]]),
    (MATRIX, "1,5\t2\n3\t4,5", [[1.5, 2], [3, 4.5]]),
    (MATRIX, "1,5;2\n3;4,5", [[1.5, 2], [3, 4.5]]),
    (MATRIX, '"1,000.5",2\n,\n"3","4"', [[1000.5, 2], [3, 4]]),
    (LIST, "(5)\n(6)", "write a minus sign"),
    (MATRIX, "1 2; 3 4", [[1, 2], [3, 4]]),
    (MATRIX, "1 2", [[1, 2]]),
    (MATRIX, repr(jnp.eye(2)), [[1, 0], [0, 1]]),
    (MATRIX, "1,000\n2,000", "has a comma or space inside"),
    (MATRIX, "1 2\n3", "row 1 has 2 values, and row 2 has 1 value"),
    (MATRIX, "1 2 3\n4 5 6", "needs n × 2 values, not 2 × 3 values"),
    (("float32", ["n", 1]), "1,5\n2", [[1.5], [2]]),
    (("float32", [2, 2]), "1 2 3 4", [[1, 2], [3, 4]]),
    (("float32", [3]), "1 2", "needs 3 values, not 2 values"),
    (("bool", [2]), str(jnp.array([True, False])), [1, 0]),
    (("float32", [2, 2], "complex"), repr(jnp.array([1 + 2j, -0.5j])), [[1, 2], [0, -0.5]]),
    (SCALAR, "1,5", 1.5),
    (SCALAR, "1,000", "thousands or decimals"),
    (SCALAR, repr(jnp.asarray(1.5)), 1.5),
    *(
        (KEY, str(seed), jax.random.key_data(jax.random.key(seed)).tolist())
        for seed in (42, -1, 2**32 + 5)
    ),
    (KEY, "[3, 4]", [3, 4]),
    (KEY, repr(jax.random.key(42)), [0, 42]),
    (KEY, repr(jax.random.PRNGKey(42)), [0, 42]),
    (KEY, "1.5", "not a whole number"),
]

SCRIPT = """
import { parseKey, parseTensor } from "./page/parsing.js";
const answers = JSON.parse(process.argv[1]).map(([[dtype, shape, kind], text]) => {
  try {
    const { tensor } = (kind === "key" ? parseKey : parseTensor)(text, { dtype, shape, kind }, 32);
    return [Array.from(tensor.data, String), tensor.shape];
  } catch (error) {
    return error.message;
  }
});
console.log(JSON.stringify(answers));
"""


@pytest.fixture(scope="module")
def answers(gallery_folder):
    cases = json.dumps([case[:2] for case in CASES])
    command = ["node", "--input-type=module", "-e", SCRIPT, cases]
    return json.loads(subprocess.check_output(command, cwd=gallery_folder))


@pytest.mark.parametrize("n", range(len(CASES)), ids=[ascii(case[1][:30]) for case in CASES])
def test_text(answers, n):
    expected = CASES[n][2]
    if isinstance(expected, str):
        assert expected in answers[n]
    else:
        assert not isinstance(answers[n], str), answers[n]
        assert np.array(answers[n][0], float).reshape(answers[n][1]).tolist() == expected
