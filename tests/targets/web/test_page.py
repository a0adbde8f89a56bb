"""The page and model.js, as a visitor and a programmer use them."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from benchmarks.chromium import BACKENDS, load_model, open_module
from tests.support import normal

IDS = np.array([0, 0, 1], np.int32)

expect.set_options(timeout=60_000)


def histogram(ids):
    """Counts <img src=x onerror="throw 1"> & $title.

    </script><b>Second</b> paragraph."""
    return jnp.bincount(ids, length=3)


def output(page, name):
    return page.locator(f'#outputs [data-name="{name}"]')


def bar_heights(page):
    return page.eval_on_selector_all("#outputs .bar", "bars => bars.map(b => b.style.height)")


@pytest.mark.parametrize("backend", BACKENDS)
def test_bincount_follows_edits(page, publish, backend):
    url, report = publish(histogram, (IDS,), shapes="n")
    assert "Every op stays on WebGPU." in report.notes
    # Enough cores for the runtime to start its worker threads.
    page.add_init_script("Object.defineProperty(navigator, 'hardwareConcurrency', {value: 4})")
    page.goto(f"{url}?backend={backend}")
    values, field = output(page, "output").locator(".values"), page.get_by_label("ids", exact=True)
    expect(values).to_have_text("[2, 1, 0]")
    expect(page.locator("#verdict")).to_have_text("Example matches JAX (exactly)")
    expect(page.locator("#timing")).to_contain_text(f"Ran on {BACKENDS[backend]} in")
    assert bar_heights(page) == ["100%", "50%", "0%"]

    field.fill("2 2, 2\n2, 1")
    expect(values).to_have_text("[0, 1, 4]")
    assert bar_heights(page) == ["0%", "25%", "100%"]
    field.fill("[1, <b>]")
    expect(page.locator(".problem")).to_have_text('"<b>" is not a whole number.')
    field.fill("[[1], [2]]")
    expect(page.locator("#error")).to_have_text('Input "ids" must have shape [n], not [2, 1].')
    page.get_by_role("button", name="Reset").click()
    expect(values).to_have_text("[2, 1, 0]")
    expect(page.locator("#error")).to_be_hidden()


def test_controls_and_charts_by_keyboard_on_a_phone(page, publish):
    def draw(key, scale, negate, picture):
        return {
            "noise": jax.random.key_data(key)[1],
            "scaled": jnp.where(negate, -scale, scale),
            "colour": picture.mean((0, 1)),
            "inverse": 1 - picture,
            "wave": scale * jnp.arange(100.0),
        }

    url, _ = publish(draw, (jax.random.key(7), 2.0, False, np.zeros((16, 16, 3), "f4")))
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(f"{url}?backend=wasm")
    expect(output(page, "noise").locator(".number")).to_have_text("7")
    expect(output(page, "wave").get_by_role("img", name="Line chart")).to_be_visible()
    expect(output(page, "inverse").get_by_role("img", name="Picture")).to_be_visible()

    page.get_by_label("key", exact=True).focus()
    for key in ("Tab", "Enter", "Tab", "End", "Tab", "Tab", "Space"):
        page.keyboard.press(key)
    expect(output(page, "scaled").locator(".number")).to_have_text("-5")
    expect(output(page, "noise").locator(".number")).not_to_have_text("7")

    png = io.BytesIO()
    Image.new("RGB", (40, 30), (255, 0, 51)).save(png, "png")
    picker = page.get_by_label("Picture for picture")
    picker.set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": png.getvalue()})
    expect(output(page, "colour").locator(".values")).to_have_text("[1, 0, 0.2]")
    picker.set_input_files({"name": "b.png", "mimeType": "image/png", "buffer": b"text"})
    expect(page.get_by_text('"b.png" is not a picture')).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_a_wrong_result_is_shown_and_no_gpu_means_webassembly(page, publish, tmp_path):
    url, _ = publish(histogram, (IDS,))
    example = tmp_path / "site/page/example.bin"
    example.write_bytes(bytes(example.stat().st_size))
    page.add_init_script("delete Navigator.prototype.gpu")
    page.goto(url)
    expect(page.locator("#verdict")).to_contain_text("differs from JAX (largest error 3)")
    expect(page.locator("#timing")).to_contain_text("WebAssembly")
    page.get_by_label("Back end").select_option("webgpu")
    expect(page.locator("#error")).to_contain_text("this browser offers no GPU")


def test_text_stays_text_and_a_file_says_how_to_serve_it(page, publish, tmp_path):
    publish(histogram, (IDS,), check=False)
    page.goto((tmp_path / "site/index.html").as_uri())
    expect(page.get_by_role("alert")).to_contain_text("outjax serve")
    expect(page.locator("header p")).to_have_text(
        ['Counts <img src=x onerror="throw 1"> & $title.', "</script><b>Second</b> paragraph."]
    )
    assert page.title() == "histogram"


def test_the_module_runs_by_name_and_names_each_mistake(page, publish):
    options = {"shapes": ("2*n", "n"), "constraints": ["n <= 2"]}
    url, _ = publish(lambda x, y: x[::2] + y, (normal(2), normal(1)), **options)
    open_module(page, url)
    assert load_model(page, "auto") == "webgpu"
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
