import contextlib

import pytest

import outjax
from benchmarks.chromium import chromium, served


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
        context.on("request", note_request)
        tab = context.new_page()
        tab.on("pageerror", faults.append)
        yield tab
    assert not faults


@pytest.fixture
def publish(tmp_path):
    """Exports a function and serves it, giving its address and report."""
    with contextlib.ExitStack() as servers:

        def publish(fn, args, **options):
            site = tmp_path / "site"
            report = outjax.export(fn, args, site, format="web", runtime="npm", **options)
            return servers.enter_context(served(site)), report

        yield publish
