"""Running a web export in headless Chromium."""

import base64
import contextlib
import shutil
import threading

import numpy as np
from playwright.sync_api import sync_playwright

from outjax.targets.web.server import SiteServer

BACKENDS = {"webgpu": "WebGPU", "wasm": "WebAssembly"}

_FLAGS = [
    # WebGPU on SwiftShader, which needs no GPU.
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--enable-unsafe-swiftshader",
    # No traffic of the browser's own.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]

_LOAD = """async (options) => {
  await window.model?.release();
  window.model = null;
  window.module = await import("./model.js");
  window.model = await module.load(options);
  return model.backend;
}"""

_RUN = """async (encoded) => {
  window.inputs = encoded.map(({ bytes, shape }, i) => ({
    data: new module.ARRAY_TYPES[model.inputs[i].dtype](Uint8Array.fromBase64(bytes).buffer),
    shape,
  }));
  return (await model.run(inputs)).map(({ data, shape }, i) => ({
    bytes: new Uint8Array(data.buffer, data.byteOffset, data.byteLength).toBase64(),
    shape,
    dtype: model.outputs[i].dtype,
  }));
}"""


@contextlib.contextmanager
def chromium(*flags):
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        raise RuntimeError("This needs Chromium on PATH.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=[*_FLAGS, *flags])
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def served(folder):
    """The address of a folder, for as long as the block runs."""
    with SiteServer(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.url
        finally:
            server.shutdown()


def open_module(page, url):
    """Go to the site's origin without starting its page."""
    page.goto(f"{url}outjax.json")


def load_model(page, backend, **options):
    """Load the site's model as `window.model`, and return the back end that it chose."""
    return page.evaluate(_LOAD, {"backend": backend, **options})


def run_model(page, arrays):
    encoded = [
        {"bytes": base64.b64encode(x.tobytes()).decode(), "shape": list(x.shape)}
        for x in map(np.asarray, arrays)
    ]
    return [
        np.frombuffer(base64.b64decode(x["bytes"]), x["dtype"]).reshape(x["shape"])
        for x in page.evaluate(_RUN, encoded)
    ]
