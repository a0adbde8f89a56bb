"""model.js, as a programmer uses it: in a page, in a worker and in Node."""

import json
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outjax
from benchmarks.chromium import load_model, open_module, run_model
from tests.support import assert_same, normal
from tests.targets.web import gallery

ADD = """async (url) => {
  const model = await (await import(url)).load({ function: "add" });
  const x = { data: Float32Array.of(9, 1, 2).subarray(1), shape: [2] };
  return [model.backend, ...(await model.run({ x, y: x }))[0].data];
}"""


def test_the_module_runs_by_name_and_names_each_mistake(page, publish):
    options = {"shapes": ("2*n", "n"), "constraints": ["n <= 2"]}
    url, _ = publish(lambda x, y: x[::2] + y, (normal(2), normal(1)), "none", **options)
    open_module(page, url)
    assert load_model(page, "auto") == "wasm"
    assert page.evaluate("model.inputs[0]")["shape"] == ["2*n"]
    page.evaluate(
        "() => { window.f = (...v) => ({data: Float32Array.from(v), shape: [v.length]}) }"
    )
    overlapping = """Promise.all([{y: f(10, 20), x: f(1, 2, 3, 4)}, [f(1, 2), f(5)]].map(model.run))
        .then(runs => runs.map(([{data, shape}]) => [[...data], shape]))"""
    assert page.evaluate(overlapping) == [[[11, 23], [2]], [[6], [1]]]

    mistakes = {
        "[f(1, 2)]": "TypeError: Expected 2 input(s) but got 1",
        "{x: f(1, 2)}": 'TypeError: Input "y" is missing',
        "{x: f(1, 2), z: f(1)}": 'TypeError: There is no input "z"',
        "[f(1, 2), [1]]": 'TypeError: Input "y" must be {data, shape}',
        "[f(1, 2), {data: Int32Array.of(1), shape: [1]}]": "must be Float32Array, not Int32Array",
        "[f(1, 2), {...f(1), shape: [1, 1]}]": "must have shape [n], not [1, 1]",
        "[f(1, 2), {...f(1), shape: [2]}]": "has 1 values, but shape [2] needs 2",
        "[f(1, 2, 3), f(1)]": "axis 0 of x is 2*n",
        "[f(), f()]": "RangeError: The input shapes break the rule n >= 1",
        "[f(1, 2, 3, 4, 5, 6), f(1, 2, 3)]": "the rule n <= 2",
    }
    for inputs, message in mistakes.items():
        assert message in page.evaluate(f"model.run({inputs}).then(() => 'ran', String)")
    assert "Unknown backend" in page.evaluate("module.load({backend: 'cuda'}).catch(String)")


def test_in_node_inside_a_commonjs_project(gallery_folder, tmp_path):
    (tmp_path / "package.json").write_text('{"type": "commonjs"}')
    shutil.copytree(gallery_folder, tmp_path / "my site", ignore=shutil.ignore_patterns("page"))
    (tmp_path / "main.js").write_text(
        f'({ADD})("./my site/model.js").then((x) => console.log(JSON.stringify(x)))'
    )
    done = subprocess.run(["node", tmp_path / "main.js"], capture_output=True, timeout=60)
    assert (json.loads(done.stdout), done.stderr) == (["wasm", 2, 4], b"")


def test_in_a_worker(page, gallery_url):
    open_module(page, gallery_url)
    in_worker = """(code) => new Promise((resolve) => {
      const url = URL.createObjectURL(new Blob([code], { type: "text/javascript" }));
      new Worker(url, { type: "module" }).onmessage = ({ data }) => resolve(data);
    })"""
    code = f"({ADD})({gallery_url + 'model.js'!r}).then(postMessage, (x) => postMessage(x.message))"
    assert page.evaluate(in_worker, code) == ["wasm", 2, 4]


def test_functions_share_one_download_and_their_weights(page, gallery_folder, gallery_url):
    assert (gallery_folder / "model.wasm").read_bytes().count(
        gallery.WEIGHTS[5, :16].tobytes()
    ) == 1
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    open_module(page, gallery_url)
    load_model(page, "auto", function="encode")
    page.evaluate("module.load({function: 'decode'}).then((x) => { window.other = x })")
    assert_same(run_model(page, [normal(64)]), normal(64) @ gallery.WEIGHTS)
    page.evaluate("model.release().then(() => { model = other })")
    assert_same(run_model(page, [normal(64)]), np.tanh(normal(64) @ gallery.WEIGHTS))
    assert requests.count(f"{gallery_url}model.wasm") == 1
    assert page.evaluate("Object.keys(module.signatures)") == [*gallery.FUNCTIONS]
    assert "use add, controls" in page.evaluate("module.load({function: 'x'}).catch(String)")
    assert 'runtime="none"' in page.evaluate("module.load({backend: 'webgpu'}).catch(String)")


def test_long_runs_take_turns_and_keep_the_inputs_they_were_given(page, gallery_url):
    open_module(page, gallery_url)
    load_model(page, "wasm", function="count")
    script = """() => {
      const steps = { data: Int32Array.of(5), shape: [] };
      const first = model.run([steps]);
      steps.data[0] = 8;
      const runs = [first, model.run([steps])];
      model.release();
      runs.push(model.run([steps]));
      return Promise.all(runs.map((run) => run.then(([x]) => x.data[0], String)));
    }"""
    assert page.evaluate(script) == [5, 8, "Error: The model was released. Load it again."]


def test_a_page_that_forbids_workers_runs_long_work_itself(page, gallery_url):
    policy = {"Content-Security-Policy": "worker-src 'none'", "Content-Type": "text/html"}
    page.route("**/strict.html", lambda route: route.fulfill(body="", headers=policy))
    page.goto(f"{gallery_url}strict.html")
    load_model(page, "wasm", function="count")
    assert run_model(page, [np.int32(9)]) == [9]


def test_the_functions_that_javascript_supplies(page, gallery_url):
    edges = np.float32([0, 1, -1, 0.5, -2, 3, 1e4, -3e9, 1e30, np.inf, -np.inf, np.nan])
    args = [x.ravel() for x in np.meshgrid(edges, edges)]
    open_module(page, gallery_url)
    load_model(page, "wasm", function="library")
    assert_same(run_model(page, args), jax.jit(gallery.library)(*args), 1e-6)


def test_memory_grows_and_a_failure_spoils_nothing(page, gallery_url):
    open_module(page, gallery_url)
    load_model(page, "wasm", function="outer")
    with pytest.raises(Exception, match=r"RangeError: These inputs need 1718\d MB"):
        run_model(page, [np.zeros(2**16, "f4")])
    for n in (301, 1):
        assert_same(run_model(page, [normal(n)]), np.outer(normal(n), normal(n)))
    load_model(page, "wasm", function="root")
    with pytest.raises(Exception, match="x must not be <b>negative"):
        run_model(page, [np.float32(-1)])
    assert run_model(page, [np.float32(9)]) == [3]


def test_a_module_of_another_export_is_refused(page, publish, tmp_path):
    url, _ = publish(lambda x: x + 1, (normal(9),), "none", check=False)
    other = tmp_path / "other"
    outjax.export(lambda x: x - 1, (normal(9),), other, format="web", runtime="none", check=False)
    shutil.copy(other / "model.wasm", tmp_path / "site")
    open_module(page, url)
    with pytest.raises(Exception, match="not of the same export"):
        load_model(page, "wasm")


def test_a_gradient_is_a_function_too(page, publish):
    url, _ = publish(jnp.sin, (normal(3),), with_gradient=True)
    open_module(page, url)
    load_model(page, "auto", function="vjp")
    assert_same(run_model(page, [normal(3), np.ones(3, "f4")]), np.cos(normal(3)))
