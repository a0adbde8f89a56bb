// Loads the model, checks it against JAX, and runs it again after each edit.

import { load, signatures } from "../model.js";
import { element, flash, note } from "./dom.js";
import { editor } from "./editors.js";
import { loadExample } from "./example.js";
import { addressWith, readLink, writeLink } from "./link.js";
import { result } from "./results.js";
import { copyText } from "./saving.js";
import { explainSizes } from "./shapes.js";
import { compare, formatNumber, isSame } from "./tensors.js";

const BACKEND_NAMES = { webgpu: "WebGPU", wasm: "WebAssembly" };
const LONG_MS = 400; // a run that lasts longer says so, and gives way to an edit
const WORTH_REPEATING_MS = 1000;

const $ = (id) => document.getElementById(id);
const query = new URLSearchParams(location.search);
const example = await loadExample(query.get("function"));
const { inputs, outputs } = signatures[example.name];
const results = outputs.map((port, i) => result(port, example.outputs[i]));

let editors = [];
let lastEdited = 0;
let link = Promise.resolve();
let model = null;
let verdict = null; // on the example, by this model
let longRun = null; // its AbortController
let isWarm = false;
let isBusy = false;
let needsLoad = true;
let needsRun = false;

const tensors = () => editors.map((each) => each.tensor);
const isReadable = () => editors.every((each) => each.isReadable);
const isExample = () => isReadable() && tensors().every((x, i) => isSame(x, example.inputs[i]));

function showInputs(given) {
  editors = inputs.map((port, i) =>
    editor(port, { ...example, example: example.inputs[i], initial: given[i] }, () => {
      lastEdited = i;
      onEdit();
    }),
  );
  const cards = editors.map((each) => each.card);
  $("inputs").replaceChildren(...(cards.length ? cards : [note("This function takes no inputs.")]));
}

function showLinkNotice(text) {
  Object.assign($("link-notice"), { textContent: text, hidden: !text });
}

async function openLink() {
  const { tensors, unread } = await readLink(inputs, example.inputs);
  const why = "It is cut short, or is for another version of this page.";
  showLinkNotice(unread.length ? `The link's ${unread.join(", ")} cannot be read. ${why}` : "");
  showInputs(tensors);
  runAgain();
}

function onEdit() {
  link = link
    .then(() => writeLink(inputs, tensors(), example.inputs))
    .catch(() => null)
    .then((address) => {
      showLinkNotice(address ? "" : "These inputs are too large to go in a link.");
      return address;
    });
  pin(true);
  runAgain();
}

function runAgain() {
  showVerdict();
  needsRun = true;
  longRun?.abort();
  work();
}

/** On a narrow screen, the outputs are pinned below the inputs that are in view. */
function pin(isPinned) {
  $("results").classList.toggle("pinned", isPinned);
  $("expand").hidden = !isPinned;
}

/** A match is claimed only beside the example's own result. A mismatch is about the device. */
function showVerdict() {
  $("verdict").hidden = !verdict || (verdict.matches && !isExample());
  if (!verdict) return;
  const { matches, largestError } = verdict;
  const error = largestError ? `largest error ${formatNumber(largestError, 2)}` : "exactly";
  $("verdict").textContent = `Example ${matches ? "matches" : "differs from"} JAX (${error})`;
  $("verdict").className = matches ? "good" : "bad";
}

function duration(ms) {
  if (ms < 0.1) return "under 0.1 ms";
  return ms < 1000 ? `${ms.toFixed(ms < 100 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;
}

function showProgress({ loaded, total }) {
  const megabytes = (bytes) => (bytes / 1e6).toFixed(total < 1e7 ? 1 : 0);
  Object.assign($("progress"), { max: total, value: loaded });
  $("timing").textContent =
    loaded < total ? `Downloading: ${megabytes(loaded)} of ${megabytes(total)} MB` : "Starting…";
}

async function loadModel() {
  const previous = model;
  model = verdict = null;
  isWarm = false;
  showVerdict();
  $("progress").hidden = false;
  $("timing").textContent = "Loading…";
  try {
    const options = { backend: $("backend").value, onProgress: showProgress };
    model = await load({ function: example.name, ...options });
    // A GPU's kernels are the visitor's own, so they are checked whatever the inputs are.
    if (model.backend === "webgpu" && !isExample()) judge(await model.run(example.inputs));
  } finally {
    $("progress").hidden = true;
    await previous?.release();
  }
}

function judge(answers) {
  verdict = compare(answers, example.outputs, outputs, example.tolerance);
  showVerdict();
}

async function runAndShow() {
  const [controller, isChecked] = [new AbortController(), isExample()];
  const timer = setTimeout(() => {
    $("timing").textContent = "Running…";
    $("outputs").classList.add("stale");
    longRun = controller;
    if (needsRun || needsLoad) controller.abort();
  }, LONG_MS);
  const start = performance.now();
  const answers = await model.run(tensors(), { signal: controller.signal }).finally(() => {
    clearTimeout(timer);
    longRun = null;
  });
  const elapsed = performance.now() - start;
  $("timing").textContent = `Ran on ${BACKEND_NAMES[model.backend]} in ${duration(elapsed)}`;
  results.forEach((each, i) => each.show(answers[i]));
  if (isChecked) judge(answers);
  // The first run also starts a worker or compiles kernels, so a second gives the time to show.
  needsRun ||= !isWarm && elapsed < WORTH_REPEATING_MS;
  isWarm = true;
}

function showFailure(error) {
  const broken = error?.cause?.rule;
  $("timing").textContent = "Not running";
  if (broken) {
    const at = broken.ports.includes(lastEdited) ? lastEdited : broken.ports.at(-1);
    editors[at].complain(explainSizes(error.cause, inputs, tensors(), at));
  } else if (error?.name !== "AbortError") {
    $("error").textContent = error?.message ?? String(error);
    $("retry").hidden = Boolean(model);
    $("failure").hidden = false;
  }
}

/** Catches up with the visitor. Edits made during a run lead to one more run, not one each. */
async function work() {
  if (isBusy) return;
  isBusy = true;
  $("outputs").setAttribute("aria-busy", true);
  while (needsLoad || (needsRun && model)) {
    let isFresh = false;
    $("failure").hidden = true;
    try {
      if (needsLoad) {
        needsLoad = false;
        await loadModel();
      }
      await link; // so that the address is not behind the result
      needsRun = false;
      for (const each of editors) each.complain("");
      if (isReadable()) {
        await runAndShow();
        isFresh = true;
      } else $("timing").textContent = "Not running";
    } catch (error) {
      showFailure(error);
    }
    $("outputs").classList.toggle("stale", !isFresh);
    for (const each of results) each.allowSaving(isFresh);
  }
  $("outputs").setAttribute("aria-busy", false);
  isBusy = false;
}

function loadAgain() {
  needsLoad = true;
  runAgain();
}

function showFunctions() {
  const links = example.names.map((name) => {
    const href = addressWith({ hash: "", function: name });
    return element("a", { href, "aria-current": name === example.name && "page" }, name);
  });
  document.querySelectorAll("header").forEach((header, i) => {
    header.hidden = example.names[i] !== example.name;
  });
  Object.assign(document.querySelector("nav"), { hidden: links.length < 2 }).append(...links);
}

const requested = query.get("backend");
$("backend").value = Object.hasOwn(BACKEND_NAMES, requested) ? requested : "auto";
$("backend").addEventListener("change", ({ target: { value } }) => {
  const address = addressWith({ backend: value === "auto" ? null : value });
  history.replaceState(history.state, "", address);
  loadAgain();
});
$("retry").addEventListener("click", loadAgain);
$("reset").addEventListener("click", () => {
  showInputs(example.inputs);
  onEdit();
});
$("share").addEventListener("click", async () => {
  const address = await writeLink(inputs, tensors(), example.inputs);
  flash($("share"), address ? await copyText(address) : "Too large");
});
$("expand").addEventListener("click", () => {
  pin(false);
  $("results").scrollIntoView();
});
addEventListener("hashchange", openLink);
showFunctions();
pin(inputs.length > 0);
$("outputs").replaceChildren(...results.map((each) => each.card));
await openLink();
