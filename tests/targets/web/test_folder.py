"""What is written, where the runtime comes from, and how it is served. No browser."""

import http.client
import os
from urllib.parse import urlsplit

import jax.numpy as jnp
import pytest

import outjax
from benchmarks.chromium import served
from outjax.cli.models import model_in
from outjax.codegen.render.wasm.encoding import OPCODES
from outjax.errors import MismatchError, OutjaxError, UsageError
from outjax.targets.web.runtime import VERSION, WITH_WEBGPU
from outjax.targets.web.webgpu import BrowserOnnx
from tests.support import normal

CDN_SCRIPT = f"https://cdn.jsdelivr.net/npm/onnxruntime-web@{VERSION}/dist/{WITH_WEBGPU.script}"


def export(site, **options):
    return outjax.export(lambda x: x + 1, (normal(3),), site, format="web", check=False, **options)


def contents(site):
    return {p.relative_to(site).as_posix(): p.read_bytes() for p in site.rglob("*") if p.is_file()}


@pytest.fixture
def package(tmp_path):
    """A stand-in for a project that has installed another version."""
    dist = tmp_path / "project/node_modules/onnxruntime-web/dist"
    dist.mkdir(parents=True)
    (dist / WITH_WEBGPU.script).write_text("/*! ONNX Runtime Web v9.9.9 */")
    (dist / WITH_WEBGPU.binary).write_bytes(b"\0asm")
    (dist / "ort.all.js").write_text("not needed")
    return tmp_path / "project"


@pytest.fixture
def no_npm(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_npm_is_needed_only_once(tmp_path, monkeypatch):
    export(tmp_path / "a", runtime="npm")
    monkeypatch.setenv("PATH", str(tmp_path))
    report = export(tmp_path / "b")
    files = contents(tmp_path / "b")
    assert files == contents(tmp_path / "a")
    assert len(files[f"runtime/{WITH_WEBGPU.binary}"]) == WITH_WEBGPU.binary_bytes
    assert b"https://" not in files["model.js"] + files["index.html"]
    assert f"holds onnxruntime-web {VERSION}, and" in report.notes[-1]


def test_a_named_folder_gives_only_what_is_needed(tmp_path, package, no_npm):
    report = export(tmp_path / "site", runtime=package)
    assert len(os.listdir(tmp_path / "site/runtime")) == 2
    assert "9.9.9" in report.notes[-1] and f"made for {VERSION}" in report.notes[-1]
    with pytest.raises(UsageError, match="is not a folder with"):
        export(tmp_path / "site", runtime=tmp_path / "nowhere")


@pytest.mark.parametrize(("runtime", "why"), [("cdn", "as requested"), (None, "npm is not")])
def test_the_cdn(tmp_path, no_npm, runtime, why):
    report = export(tmp_path / "site", runtime=runtime)
    assert "CDN" in report.notes[-1] and why in report.notes[-1]
    assert CDN_SCRIPT in (tmp_path / "site/model.js").read_text()
    assert not (tmp_path / "site/runtime").exists()


def test_a_failing_npm(tmp_path, no_npm):
    (tmp_path / "npm").write_text("#!/bin/sh\necho 'no network' >&2; exit 1")
    (tmp_path / "npm").chmod(0o755)
    assert "npm failed (no network)" in export(tmp_path / "site").notes[-1]
    with pytest.raises(OutjaxError, match="no network"):
        export(tmp_path / "site", runtime="npm")


def test_only_an_untouched_export_is_replaced(tmp_path, package):
    site = tmp_path / "site"
    export(site, runtime=package)
    export(site, runtime="cdn")
    assert not (site / "runtime").exists()
    (site / "page/notes.txt").write_text("mine")
    before = contents(site)
    with pytest.raises(UsageError, match="did not write"):
        export(site, runtime="cdn")
    assert contents(site) == before


def test_types_are_declared_or_refused(tmp_path):
    options = {"format": "web", "runtime": "cdn", "check": False}
    outjax.export(lambda x: x > 0, (normal(3),), tmp_path / "site", **options)
    declared = (tmp_path / "site/model.d.ts").read_text()
    assert '"x": Tensor<Float32Array>' in declared
    assert "Outputs = [Tensor<Uint8Array>]" in declared
    with pytest.raises(UsageError, match="no typed array for output: bfloat16"):
        outjax.export(lambda x: x.astype(jnp.bfloat16), (normal(3),), tmp_path / "b", **options)


def test_the_server(tmp_path, package):
    export(tmp_path / "site", runtime=package)
    (tmp_path / "site/link").symlink_to(package)

    with served(tmp_path / "site") as url:

        def head(path, **headers):
            connection = http.client.HTTPConnection(urlsplit(url).netloc)
            connection.request("HEAD", path, headers=headers)
            with connection.getresponse() as response:
                return response

        assert url.startswith("http://127.0.0.1:")
        assert head("/model.js").headers.get_content_type() == "text/javascript"
        assert head(f"/runtime/{WITH_WEBGPU.binary}").headers["Content-Type"] == "application/wasm"
        assert head("/").headers["Cross-Origin-Embedder-Policy"] == "require-corp"
        assert head("/link/").status == 404
        assert head("/", Host="other.example").status == 403


def test_no_runtime_needs_no_tool_and_the_check_runs_the_module(tmp_path, no_npm, monkeypatch):
    options = {"format": "web", "runtime": "none"}
    assert outjax.export(lambda x: x + 1, (normal(3),), tmp_path / "a", **options).error == 0
    export(tmp_path / "b", runtime="none")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    files = {"index.html", "model.d.ts", "model.js", "model.wasm", "outjax.json", "package.json"}
    assert set(os.listdir(tmp_path / "a")) == {*files, "page"}
    with pytest.raises(UsageError, match=r"without model\.onnx"):
        model_in(tmp_path / "a")

    monkeypatch.setitem(OPCODES, "f32.add", OPCODES["f32.sub"])
    with pytest.raises(MismatchError, match="diverges is add"):
        outjax.export(lambda x: x + 1, (1.0,), tmp_path / "c", **options)


def test_the_check_runs_the_file_for_webgpu_too(tmp_path, monkeypatch):
    monkeypatch.setattr(BrowserOnnx, "run", lambda self, path, function, inputs: inputs)
    with pytest.raises(MismatchError):
        outjax.export(lambda x: x + 1, (1.0,), tmp_path / "a", format="web", runtime="cdn")
