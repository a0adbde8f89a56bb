import contextlib

import pytest
from playwright.sync_api import expect

import outjax
from benchmarks.chromium import chromium, served
from tests.targets.web import gallery

expect.set_options(timeout=60_000)


@pytest.fixture(scope="package")
def browser():
    # Optimising the runtime's 29 MB of code would take longer than these small models run.
    with chromium("--js-flags=--liftoff-only --wasm-lazy-validation") as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A tab that fails its test on an uncaught error, or on a request to another host."""
    faults = []

    def note_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "blob:", "data:", "file:")):
            faults.append(request.url)

    with contextlib.closing(browser.new_context()) as context:
        context.set_default_timeout(120_000)
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        context.on("request", note_request)
        tab = context.new_page()
        tab.on("pageerror", lambda error: faults.append(error))
        yield tab
    assert not faults


@pytest.fixture
def publish(tmp_path):
    """Exports a function and serves it, giving its address and report."""
    with contextlib.ExitStack() as servers:

        def publish(fn, args, runtime="npm", **options):
            site = tmp_path / "site"
            report = outjax.export(fn, args, site, format="web", runtime=runtime, **options)
            return servers.enter_context(served(site)), report

        yield publish


@pytest.fixture(scope="package")
def gallery_folder(tmp_path_factory):
    site = tmp_path_factory.mktemp("gallery") / "site"
    gallery.export(site)
    return site


@pytest.fixture(scope="package")
def gallery_url(gallery_folder):
    with served(gallery_folder) as url:
        yield url


@pytest.fixture
def visit(page, gallery_url):
    """Opens the page of one of the gallery's functions, and waits for its example."""

    def visit(name):
        page.goto(f"{gallery_url}?function={name}")
        expect(page.locator("#verdict")).to_contain_text("matches JAX")
        expect(page.locator("#outputs")).to_have_attribute("aria-busy", "false")
        return gallery.Visitor(page)

    return visit
