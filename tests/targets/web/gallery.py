"""One folder with a function for each kind of input and output, and a visitor to its pages."""

import io
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from PIL import Image

import outjax
from tests.support import normal

WEIGHTS = normal(64, 64)
# Half green and half transparent, with no size of its own.
SVG = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 2 2">
<rect width="1" height="2" fill="lime"/></svg>"""


def add(x, y):
    """Adds two lists."""
    return x + y


def controls(key, gain, negate):
    return {
        "bits": jax.random.key_data(key),
        "scaled": jnp.where(negate, -gain, gain),
        "wave": 12345 + gain * jnp.sin(jnp.arange(100.0) / 9) / 40,
        "x_table": gain * jnp.arange(6.0).reshape(2, 3) / 3,
    }


def grey(picture, gain):
    return {"colour": picture.mean((0, 1)), "grey": gain * picture.mean(-1)}


def measure(pictures):
    return jnp.array(pictures.shape)


def count(steps):
    """Never ends if `steps` is negative."""
    return lax.while_loop(lambda x: x != steps, lambda x: (x + 1) % 2**30, 0)


def root(x):
    return jnp.sqrt(eqx.error_if(x, x < 0, "x must not be <b>negative</b>"))


def library(x, y):
    return jnp.sin(x), jnp.cos(x), jnp.power(x, y), jnp.fmod(x, y)


FUNCTIONS = {
    "add": (add, (np.float32([1, 2, 3]),) * 2, ("n", "n")),
    "controls": (controls, (jax.random.key(7), 2.0, False), None),
    "grey": (grey, (np.full((16, 16, 3), 0.5, "f4"), 1.0), None),
    "measure": (measure, (np.zeros((1, 16, 16, 1), "f4"),), "b, 4*h, 4*w, 1"),
    "count": (count, (3,), None),
    "root": (root, (4.0,), None),
    "library": (library, (normal(5), normal(5)), ("n", "n")),
    "outer": (lambda x: jnp.outer(x, x), (normal(2),), "n"),
    "encode": (lambda x: x @ WEIGHTS, (normal(64),), None),
    "decode": (lambda x: jnp.tanh(x @ WEIGHTS), (normal(64),), None),
}


def export(site):
    fn, args, shapes = ({name: x[n] for name, x in FUNCTIONS.items()} for n in range(3))
    return outjax.export(fn, args, site, format="web", shapes=shapes, runtime="none")


def picture_file(image):
    png = io.BytesIO()
    image.save(png, "png")
    return {"name": "a.png", "mimeType": "image/png", "buffer": png.getvalue()}


@dataclass
class Visitor:
    page: Any

    def field(self, name):
        return self.page.get_by_label(name, exact=True)

    def input(self, name):
        return self.page.locator(f'#inputs [data-name="{name}"]')

    def output(self, name="output"):
        return self.page.locator(f'#outputs [data-name="{name}"]')

    def values(self, name="output"):
        return self.output(name).locator(".values")

    def download(self, name, kind):
        with self.page.expect_download() as download:
            self.page.get_by_role("button", name=f"Download {name} as {kind}").click()
        assert download.value.suggested_filename == f"{name}.{kind.lower()}"
        return download.value.path()

    def picture(self, name):
        return np.asarray(Image.open(self.download(name, "PNG")))

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")
