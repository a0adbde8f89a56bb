"""The page, as a visitor uses it."""

import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from benchmarks.chromium import BACKENDS, served
from tests.targets.web.gallery import SVG, Visitor, picture_file

IDS = np.array([0, 0, 1], np.int32)


def histogram(ids):
    """Counts <img src=x onerror="throw 1"> & $title.

    </script><b>Second</b> paragraph."""
    return jnp.bincount(ids, length=3)


def bar_heights(page):
    return page.eval_on_selector_all("#outputs .bar", "bars => bars.map(b => b.style.height)")


@pytest.mark.parametrize("backend", BACKENDS)
def test_bincount_follows_edits(page, publish, backend):
    url, report = publish(histogram, (IDS,), shapes="n")
    assert "Every op stays on WebGPU." in report.notes
    # Enough cores for the runtime to start its worker threads.
    page.add_init_script("Object.defineProperty(navigator, 'hardwareConcurrency', {value: 4})")
    page.goto(f"{url}?backend={backend}")
    values, field = Visitor(page).values(), Visitor(page).field("ids")
    expect(values).to_have_text("[2, 1, 0]")
    expect(page.locator("#verdict")).to_have_text("Example matches JAX (exactly)")
    expect(page.locator("#timing")).to_contain_text(f"Ran on {BACKENDS[backend]} in")
    assert bar_heights(page) == ["100%", "50%", "0%"]

    field.fill("2 2, 2\n2, 1")
    expect(values).to_have_text("[0, 1, 4]")
    assert bar_heights(page) == ["0%", "25%", "100%"]
    field.fill("[1, <b>]")
    expect(page.locator(".problem")).to_have_text('"<b>" is not a whole number.')
    field.fill("[[1, 2], [2, 1]]")
    expect(page.locator(".problem")).to_have_text("This needs one list, not 2 × 2 values.")
    page.get_by_role("button", name="Reset").click()
    expect(values).to_have_text("[2, 1, 0]")
    expect(page.locator(".problem")).to_be_empty()


def test_a_histogram_downloads_under_150_kb(page, publish):
    url, _ = publish(histogram, (IDS,), shapes="n", check=False)
    responses = []
    page.on("response", lambda response: responses.append(response))
    page.goto(url)
    expect(page.locator("#timing")).to_contain_text("Ran on WebAssembly")
    assert f"{url}model.wasm" in [x.url for x in responses]
    assert sum(int(x.headers["content-length"]) for x in responses) < 150_000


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


def test_a_reload_or_a_link_gives_the_same_inputs_and_result(page, visit):
    visitor = visit("controls")
    visitor.field("key").fill("42")
    visitor.field("gain").fill("0.1")
    page.get_by_label("negate").check()
    expect(visitor.values("scaled")).to_have_text("-0.1")
    page.get_by_role("button", name="Copy link").click()
    expect(page.locator("#share")).to_have_text("Copied")
    assert visitor.clipboard() == page.url
    page.reload()
    friend = Visitor(page.context.new_page())
    friend.page.goto(page.url)
    for each in (visitor, friend):
        expect(each.values("scaled")).to_have_text("-0.1")
        expect(each.values("bits")).to_have_text(
            str(jax.random.key_data(jax.random.key(42)).tolist())
        )
        expect(each.field("gain")).to_have_value("0.1")
        expect(each.page.locator("#verdict")).to_be_hidden()

    page.goto(page.url[:-4])
    expect(page.get_by_role("alert").filter(has_text="cut short")).to_contain_text("negate")
    expect(visitor.values("scaled")).to_have_text("0.1")
    page.get_by_role("button", name="Reset").click()
    expect(page).to_have_url(re.compile(r"\?function=controls$"))


def test_inputs_too_large_for_a_link_survive_a_reload(page, publish):
    url, _ = publish(jnp.max, (np.zeros((400, 400, 3), "f4"),), "none", check=False)
    page.goto(url)
    noise = np.random.default_rng(0).integers(0, 205, (400, 400, 3), np.uint8)
    page.get_by_label("Picture for").set_input_files(picture_file(Image.fromarray(noise)))
    expect(Visitor(page).values()).to_have_text("0.8")
    expect(page.get_by_text("too large to go in a link")).to_be_visible()
    page.reload()
    expect(Visitor(page).values()).to_have_text("0.8")


def test_results_can_be_taken_away(page, visit):
    visitor = visit("controls")
    table = np.float32(2) * np.arange(6, dtype="f4").reshape(2, 3) / 3
    page.get_by_role("button", name="Copy x_table").click()
    expect(visitor.output("x_table")).to_contain_text("Copied")
    np.testing.assert_allclose(json.loads(visitor.clipboard()), table, 1e-7)
    read = np.loadtxt(visitor.download("x_table", "CSV"), "f4", delimiter=",")
    np.testing.assert_allclose(read, table, 1e-7)
    assert len(visitor.download("wave", "CSV").read_text().splitlines()) == 100
    pixels = visitor.picture("wave")[..., :3]
    is_line, is_label = ((pixels == x).all(-1) for x in ((61, 91, 217), (91, 99, 120)))
    assert is_line.any(0).mean() > 0.7 and is_label[:, :100].any()
    visitor.field("gain").fill("x")
    expect(page.get_by_role("button", name="Copy wave")).to_be_disabled()


def test_pasted_columns_and_arrays_and_unequal_lengths(page, visit):
    visitor = visit("add")
    visitor.field("x").fill("Array([1, 2], dtype=int32)")
    problem = visitor.input("x").locator(".problem")
    expect(problem).to_have_text("x has 2 values, but y has 3 values. Give them the same number.")
    expect(problem).to_be_in_viewport()
    visitor.field("y").fill("1,5\r\n2,25\r\n")
    expect(visitor.values()).to_have_text("[2.5, 4.25]")
    expect(visitor.input("y")).to_contain_text("2 values. Commas are decimal marks.")
    expect(problem).to_be_empty()
    visitor.field("x").fill("1,000\n2,000")
    expect(problem).to_contain_text('"1,000" has a comma that may mark thousands or decimals')


def test_each_kind_of_size_rule_has_a_plain_message(page, publish):
    options = {"shapes": ("2*n", "n"), "constraints": ["n <= 2"], "check": False}
    url, _ = publish(
        lambda x, y: x[::2] + y, (np.ones(2, "f4"), np.ones(1, "f4")), "none", **options
    )
    page.goto(url)
    for name, text, message in (
        ("x", "1 2 3", "x has 3 values and y has 1 value, but x needs 2."),
        ("y", "1 2 3", "x has 3 values and y has 3 values, but x needs 6."),
        ("x", "1 2 3 4 5 6", "y has 3 values, but y needs at most 2."),
    ):
        Visitor(page).field(name).fill(text)
        expect(page.locator(".problem:not(:empty)")).to_have_text(message)


def test_controls_by_keyboard_keep_the_result_in_view_on_a_phone(page, visit):
    page.set_viewport_size({"width": 320, "height": 560})
    visitor = visit("controls")
    visitor.field("key").focus()
    for key in ("Tab", "Enter", "Tab", "End", "Tab", "Tab", "Space"):
        page.keyboard.press(key)
        expect(page.locator(":focus")).to_be_in_viewport()
        expect(visitor.output("bits").get_by_role("img")).to_be_in_viewport(ratio=0.99)
    expect(visitor.values("scaled")).to_have_text("-5")
    expect(visitor.values("bits")).to_have_text(f"[0, {visitor.field('key').input_value()}]")
    page.get_by_role("button", name="Show all").click()
    assert page.locator("#results").bounding_box()["height"] > 560
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


@pytest.mark.parametrize("width", [320, 1000])
def test_messages_fit_their_place_and_move_no_field(page, visit, width):
    page.set_viewport_size({"width": width, "height": 700})
    visitor = visit("add")
    place = "(field) => field.getBoundingClientRect().top + scrollY"
    before = visitor.field("y").evaluate(place)
    for text, message in (("9" * 300 + "x", "not a number"), ("1", "same number"), ("1 2 4", "^$")):
        visitor.field("x").fill(text)
        expect(visitor.input("x").locator(".problem")).to_have_text(re.compile(message))
        assert visitor.field("y").evaluate(place) == before
        assert visitor.input("x").evaluate("(card) => card.scrollWidth <= card.clientWidth")


def test_labels_slider_tick_and_values_panel(page, visit):
    visitor = visit("controls")
    expect(visitor.output("wave").locator(".levels span")).to_have_text(
        ["12345.05", "12345", "12344.95"]
    )
    visitor.output("wave").get_by_text("Values").click()
    visitor.field("gain").fill("1000000")
    expect(visitor.field("gain slider")).to_have_attribute("max", "2000000")
    visitor.field("gain").fill("1")
    expect(visitor.field("gain slider")).to_have_attribute("max", "5")
    expect(visitor.field("gain slider")).to_have_value("1")
    expect(visitor.values("wave")).to_contain_text("12345.0029, 12345.0059,")
    expect(visitor.values("wave")).to_be_visible()
    expect(page.locator("#verdict")).to_be_hidden()
    visitor.field("gain").fill("2")
    expect(page.locator("#verdict")).to_be_visible()


def test_pictures_arrive_as_they_look(page, visit):
    visitor = visit("grey")
    picker, colour = page.get_by_label("Picture for picture"), visitor.values("colour")
    picker.set_input_files(picture_file(Image.new("RGBA", (30, 30), (0, 0, 0, 0))))
    expect(colour).to_have_text("[1, 1, 1]")

    wide = Image.new("RGB", (64, 16), "blue")
    wide.paste("red", (16, 0, 48, 16))
    picker.set_input_files(picture_file(wide))
    expect(colour).to_have_text("[1, 0, 0]")
    expect(visitor.input("picture")).to_contain_text("Cropped to the middle 25%")
    expect(page.get_by_role("img", name="The crop")).to_be_visible()
    page.get_by_label("Fit").select_option("Whole, with margins")
    expect(colour).to_have_text("[0.875, 0.75, 0.875]")
    expect(page.get_by_role("img", name="The crop")).to_be_hidden()

    picker.set_input_files({"name": "a.svg", "mimeType": "image/svg+xml", "buffer": SVG.encode()})
    expect(colour).to_have_text("[0.5, 1, 0.5]")
    picker.set_input_files({"name": "b.png", "mimeType": "image/png", "buffer": b"text"})
    expect(page.get_by_text('"b.png" is not a picture')).to_be_visible()

    visitor = visit("measure")
    page.get_by_label("Picture for").set_input_files([picture_file(wide)] * 2)
    expect(visitor.values()).to_have_text("[2, 8, 32, 1]")


def test_a_picture_keeps_its_scale(page, visit):
    visitor = visit("grey")
    expect(visitor.output("grey").locator(".scale span")).to_have_text(["16 × 16", "0", "1"])
    for gain, level in (("0.4", 51), ("1.6", 204), ("3", 255)):
        visitor.field("gain").fill(gain)
        expect(visitor.output("grey")).to_contain_text(f"max {float(gain) / 2}")
        np.testing.assert_array_equal(visitor.picture("grey")[..., 0], np.full((16, 16), level))
    expect(visitor.output("grey")).to_contain_text("clipped")


@pytest.mark.parametrize("file", ["model.wasm", "page/example.json", "page/views.js"])
def test_a_failed_download_can_be_tried_again(page, gallery_folder, tmp_path, file):
    site = shutil.copytree(gallery_folder, tmp_path / "site")
    (site / file).rename(tmp_path / "away")
    with served(site) as url:
        page.goto(url)
        expect(page.locator("#error")).to_contain_text(re.compile("Cannot download|not start"))
        (tmp_path / "away").rename(site / file)
        page.get_by_role("button", name="Try again").click()
        expect(Visitor(page).values()).to_have_text("[2, 4, 6]")
        expect(page.locator("#error")).to_be_hidden()


def test_an_endless_run_leaves_the_page_alive_and_yields_to_an_edit(page, visit):
    visitor = visit("count")
    visitor.field("steps").fill("-1")
    expect(page.locator("#timing")).to_have_text("Running…")
    visitor.field("steps").fill("12")
    expect(visitor.values()).to_have_text("12")


def test_each_function_has_a_page_and_its_errors_are_shown(page, visit):
    visitor = visit("add")
    expect(page.locator("header:visible")).to_have_text("add Adds two lists.")
    page.get_by_role("link", name="root").click()
    expect(page.locator("header:visible")).to_have_text("root")
    expect(visitor.values()).to_have_text("2")
    visitor.field("x").fill("-1")
    expect(page.locator("#error")).to_have_text("x must not be <b>negative</b>")
