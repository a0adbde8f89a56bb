"""Exports in Chromium, on both back ends, against JAX."""

import functools
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from playwright.sync_api import expect

from benchmarks.chromium import BACKENDS, load_model, open_module, run_model
from outjax.targets.web import runtime
from tests.support import assert_same, normal

EDGES = np.array(
    [0, -0.0, 1, -1, 0.5, 2.5, -3, 1e-3, 20, -20, 700.3, -100, np.inf, -np.inf, np.nan, 0.3], "f4"
)

# The runtime's own account of where it puts each node.
PLACEMENT_LOG = """async () => {
  const lines = [];
  console.log = console.error = console.warn = (line) => lines.push(line);
  const ort = await import("./runtime/ort.webgpu.bundle.min.js");
  ort.env.logLevel = "verbose";
  const options = { executionProviders: ["webgpu"], logSeverityLevel: 0 };
  await ort.InferenceSession.create("model.onnx", options);
  return lines.filter((line) => line.includes("VerifyEachNodeIsAssignedToAnEp")).join("\\n");
}"""


def assert_runs_like_jax(page, url, fn, *calls, tolerance=1e-4, backends=BACKENDS):
    open_module(page, url)
    for backend in backends:
        assert load_model(page, backend) == backend
        for args in calls:
            expected = jax.tree.leaves(jax.jit(fn)(*args))
            assert_same(run_model(page, args), expected, tolerance)


def test_metropolis_sampler(page, publish):
    def sample(key, start):
        def step(x, key):
            move, accept = jax.random.split(key)
            proposal = x + 0.5 * jax.random.normal(move, x.shape)
            gain = 0.5 * (x**2 - proposal**2)
            x = jnp.where(jnp.log(jax.random.uniform(accept, x.shape)) < gain, proposal, x)
            return x, x

        return lax.scan(step, start, jax.random.split(key, 20))[1]

    url, report = publish(sample, (jax.random.key(0), normal(4)))
    assert re.search(r"fall to the CPU: .*BitwiseXor \(uint32\)", " ".join(report.notes))
    calls = [(jax.random.PRNGKey(seed), normal(4)) for seed in (0, 2**31 - 1)]
    assert_runs_like_jax(page, url, sample, *calls)


def test_a_small_cnn_stays_on_webgpu(page, publish):
    kernel, weights = normal(3, 3, 3, 8) / 5, normal(8, 10)

    def classify(x):
        x = lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = lax.reduce_window(jax.nn.relu(x), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return jax.nn.log_softmax(x.mean((1, 2)) @ weights)

    url, report = publish(classify, (normal(1, 12, 12, 3),), shapes="b, ...")
    assert "Every op stays on WebGPU." in report.notes
    assert_runs_like_jax(page, url, classify, (normal(1, 12, 12, 3),), (normal(3, 12, 12, 3),))


def test_floats_where_webgpu_kernels_are_loose(page, publish):
    unary = jnp.log, jnp.exp, jnp.sin, jnp.cos, jnp.arccosh, jnp.arctanh, jnp.round, jnp.sign

    def edges(x, square):
        return (
            [f(x) for f in unary],
            jnp.power(square, square.T),
            jnp.clip(x, -1, 2),
            jnp.argmax(x.reshape(4, 4), 1),
            jnp.max(x.reshape(4, 4), 1),
            jax.nn.logsumexp(x.reshape(4, 4), 1),
        )

    args = EDGES, np.tile(EDGES, (16, 1))
    url, _ = publish(edges, args)
    assert_runs_like_jax(page, url, edges, args, tolerance=2e-5)


def test_integers_and_shapes_that_webgpu_lacks(page, publish):
    def awkward(n, rows, image, half):
        flags = n > 0
        return (
            jnp.abs(n) % 7 - jnp.sign(n),
            n[1::2].sum(),
            n.astype(jnp.uint8) * 3,
            (flags | flags[::-1]) ^ (n < -5),
            jnp.zeros(4).at[rows].set(jnp.arange(300.0)),
            jax.image.resize(image, (1, 7, 9, 2), "linear"),
            half * half + 1,
        )

    n = np.array([5, -(2**31), 2**31 - 1, -9, 0, 2**30], np.int32)
    args = n, np.arange(300, dtype=np.int32) % 3, normal(1, 4, 4, 2), np.float16([0.5, -3])
    url, _ = publish(awkward, args)
    assert_runs_like_jax(page, url, awkward, args)


def test_dtypes_that_only_webassembly_has(page, publish, tmp_path):
    def louder(samples):
        return samples * 3, (samples.astype(jnp.bfloat16) * 0.5).astype(jnp.float32)

    args = (np.array([1, -20000, 256], np.int16),)
    url, report = publish(louder, args)
    assert "WebGPU cannot be used" in report.notes[0] and not (tmp_path / "site/runtime").exists()
    assert_runs_like_jax(page, url, louder, args, backends=["wasm"])
    assert load_model(page, "auto") == "wasm"
    with pytest.raises(Exception, match=r"WebGPU cannot be used: .* int16"):
        load_model(page, "webgpu")


def test_the_report_names_what_the_runtime_puts_on_the_cpu(page, publish):
    def mixed(x, n):
        floats = jax.nn.log_softmax(jnp.round(x) @ x), jnp.sin(x).max(0), jnp.fmod(x, 3)
        return floats, jnp.bincount(jnp.abs(n[0]), length=3), n @ n, n & 5, (x > 0) | (n > 0)

    url, report = publish(mixed, (normal(2, 2), np.eye(2, dtype=np.int32)), check=False)
    open_module(page, url)
    on_cpu = page.evaluate(PLACEMENT_LOG).partition("[CPUExecutionProvider]")[2]
    placed = re.findall(r"\]\s+(\w+) \(", on_cpu.partition("[WebGpuExecutionProvider]")[0])
    reported = re.findall(r"1 (\w+) \(", report.notes[0])
    assert sorted(placed) == sorted(reported) == ["BitwiseAnd", "MatMul", "Mod"]


def test_auto_falls_back_when_the_gpu_refuses_a_kernel(page, publish, tmp_path):
    args = (np.float16([1, 2]),)
    url, _ = publish(lambda x: x * 2, args, check=False)
    # SwiftShader has no float16, so these nodes fail once nothing keeps them on the CPU.
    module = tmp_path / "site/model.js"
    text = module.read_text().replace("entry.cpuNodes", "[]")
    module.write_text(text.replace("entry.suitsWebgpu", "true"))
    open_module(page, url)
    assert load_model(page, "auto") == "webgpu"
    assert_same(run_model(page, args), np.float16([2, 4]))
    assert page.evaluate("model.backend") == "wasm"


def test_auto_takes_heavy_work_to_webgpu_if_there_is_one(page, publish):
    def heavy(x):
        return jnp.tanh(x[:, None] * x) @ jnp.cos(x[:, None] - x) @ jnp.cos(x[:, None] + x)[:, :999]

    url, report = publish(lambda x: heavy(x).max(), (normal(1100),), check=False)
    assert "is heavy" in report.notes[-2]
    open_module(page, url)
    assert load_model(page, "auto") == "webgpu"
    page.evaluate("delete Navigator.prototype.gpu")
    assert load_model(page, "auto") == "wasm"


def test_each_function_has_its_own_file_for_webgpu(page, publish):
    functions = {"up": jnp.ceil, "down": jnp.floor}
    url, _ = publish(functions, dict.fromkeys(functions, (normal(3),)))
    open_module(page, url)
    for name, fn in functions.items():
        assert load_model(page, "webgpu", function=name) == "webgpu"
        assert_same(run_model(page, [normal(3)]), fn(normal(3)))


class _Cdn(SimpleHTTPRequestHandler):
    """With the headers by which a CDN lets other origins use its files."""

    def end_headers(self):
        self.send_header("Access-Control-Allow-Origin", "*")
        self.send_header("Cross-Origin-Resource-Policy", "cross-origin")
        super().end_headers()

    def guess_type(self, path):
        return "text/javascript" if path.endswith(".mjs") else "application/wasm"

    def log_message(self, *_):
        self.server.requests.append(self.path)


def test_a_cdn_is_asked_only_for_webgpu_and_may_fail_once(page, publish, tmp_path, monkeypatch):
    dist = tmp_path / "dist"
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Cdn, directory=dist)) as cdn:
        cdn.requests = []
        threading.Thread(target=cdn.serve_forever, args=(0.01,), daemon=True).start()
        try:
            monkeypatch.setattr(runtime, "_CDN", f"http://127.0.0.1:{cdn.server_port}")
            url, _ = publish(jnp.square, (normal(3),), "cdn", check=False)
            # Enough cores for the runtime to start its worker threads.
            page.add_init_script(
                "Object.defineProperty(navigator, 'hardwareConcurrency', {value: 4})"
            )
            page.goto(url)
            expect(page.locator("#timing")).to_contain_text("Ran on WebAssembly")
            assert cdn.requests == []
            page.get_by_label("Back end").select_option("webgpu")
            expect(page.locator("#error")).to_contain_text("Cannot download")
            dist.symlink_to(runtime._cached(runtime.WITH_WEBGPU))
            page.get_by_role("button", name="Try again").click()
            expect(page.locator("#timing")).to_contain_text("Ran on WebGPU")
            expect(page.locator("#verdict")).to_contain_text("matches JAX")
        finally:
            cdn.shutdown()
