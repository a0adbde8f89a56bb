"""The page in Firefox. Playwright cannot drive Debian's build, so a page round it plays visitor."""

import json
import queue
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.targets.web.gallery import SVG

VISIT = """<iframe width="900" height="900"></iframe><script type="module">
const frame = document.querySelector("iframe");
const find = (selector) => frame.contentDocument.querySelector(selector);
const seen = [];

async function until(selector, text) {
  for (let tries = 0; !find(selector)?.textContent.includes(text); tries += 1) {
    if (tries > 3000) throw new Error(`${selector} lacks ${text}: ${find("main")?.innerText}`);
    await new Promise((resolve) => setTimeout(resolve, 20));
  }
  seen.push(text);
}
async function open(address) {
  await new Promise((onload) => Object.assign(frame, { onload, src: address }));
  await until("#timing", "Ran on WebAssembly");
}
function change(selector, type, properties) {
  Object.assign(find(selector), properties).dispatchEvent(new Event(type));
}

try {
  await open("./?function=count");
  await until("#verdict", "matches JAX");
  change('[aria-label="steps"]', "input", { value: "-1" });
  await until("#timing", "Running…");
  change('[aria-label="steps"]', "input", { value: "12" });
  await until("#outputs .values", "12");

  await open("./?function=grey");
  const picked = new DataTransfer();
  picked.items.add(new File([SVG], "a.svg", { type: "image/svg+xml" }));
  change('[type="file"]', "change", { files: picked.files });
  await until('[data-name="colour"] .values', "[0.5, 1, 0.5]");
  const link = frame.contentWindow.location.href;

  await open("./?function=controls");
  await until('[data-name="wave"] .levels', "12345.05");
  await open(link);
  await until('[data-name="colour"] .values', "[0.5, 1, 0.5]");
} catch (error) {
  seen.push(String(error));
}
fetch(REPORT, { method: "POST", mode: "no-cors", body: JSON.stringify(seen) });
</script>"""


class _Listener(BaseHTTPRequestHandler):
    """Takes the report. It is also the browser's proxy, so that nothing leaves this machine."""

    def do_POST(self):
        if self.path == "/report":
            self.server.reports.put(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_error(404)

    def log_message(self, *_):
        pass


def test_the_page_runs_in_firefox(gallery_folder, gallery_url, tmp_path):
    firefox = shutil.which("firefox-esr") or shutil.which("firefox")
    assert firefox, "This needs Firefox on PATH."
    with ThreadingHTTPServer(("127.0.0.1", 0), _Listener) as listener:
        listener.reports, port = queue.Queue(), listener.server_port
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        report = json.dumps(f"http://127.0.0.1:{port}/report")
        visit = VISIT.replace("SVG", json.dumps(SVG)).replace("REPORT", report)
        (gallery_folder / "visit.html").write_text(visit, encoding="utf-8")
        settings = {
            "network.proxy.type": 1,
            "network.proxy.failover_direct": False,
            "network.proxy.allow_bypass": False,
            **{f"network.proxy.{kind}": "127.0.0.1" for kind in ("http", "ssl")},
            **{f"network.proxy.{kind}_port": port for kind in ("http", "ssl")},
        }
        lines = (f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in settings.items())
        (tmp_path / "user.js").write_text("".join(lines))
        command = [firefox, "--headless", "--no-remote", "--profile", tmp_path]
        command.append(f"{gallery_url}visit.html")
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as browser:
            try:
                seen = json.loads(listener.reports.get(timeout=180))
            finally:
                browser.terminate()
                listener.shutdown()
    assert (len(seen), seen[-1]) == (10, "[0.5, 1, 0.5]")
