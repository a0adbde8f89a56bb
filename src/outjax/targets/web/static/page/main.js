// Loads the model, checks it against JAX, and runs it again after each edit.

import { inputs, load, outputs } from "../model.js";
import { card, note } from "./dom.js";
import { editor } from "./editors.js";
import { loadExample } from "./example.js";
import { compare, formatNumber } from "./tensors.js";
import { view } from "./views.js";

const BACKEND_NAMES = { webgpu: "WebGPU", wasm: "WebAssembly" };
const WORTH_REPEATING_MS = 2000;

const $ = (id) => document.getElementById(id);
const example = await loadExample();

let model = null;
let current = []; // null for an input whose text cannot be read
let isBusy = false;
let needsLoad = true;
let needsRun = false;

function showInputs() {
  current = [...example.inputs];
  const cards = inputs.map((port, i) =>
    editor(port, current[i], (tensor) => {
      current[i] = tensor;
      needsRun = true;
      work();
    }),
  );
  $("inputs").replaceChildren(...(cards.length ? cards : [note("This function takes no inputs.")]));
}

function duration(ms) {
  if (ms < 0.1) return "under 0.1 ms";
  return ms < 1000 ? `${ms.toFixed(ms < 100 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;
}

async function runAndShow(tensors) {
  const start = performance.now();
  const results = await model.run(tensors);
  const elapsed = performance.now() - start;
  $("timing").textContent = `Ran on ${BACKEND_NAMES[model.backend]} in ${duration(elapsed)}`;
  $("outputs").replaceChildren(...outputs.map((port, i) => card(port, view(results[i], port))));
  return { results, elapsed };
}

function showProgress({ loaded, total }) {
  const megabytes = (bytes) => (bytes / 1e6).toFixed(0);
  Object.assign($("progress"), { max: total, value: loaded });
  $("timing").textContent =
    loaded < total ? `Downloading: ${megabytes(loaded)} of ${megabytes(total)} MB` : "Starting…";
}

function showVerdict(results) {
  const { matches, largestError } = compare(results, example.outputs, outputs, example.tolerance);
  const error = largestError ? `largest error ${formatNumber(largestError, 2)}` : "exactly";
  $("verdict").textContent = `Example ${matches ? "matches" : "differs from"} JAX (${error})`;
  $("verdict").className = matches ? "good" : "bad";
  $("verdict").hidden = false;
}

async function loadAndCheck() {
  const previous = model;
  model = null;
  $("verdict").hidden = true;
  $("progress").hidden = false;
  $("timing").textContent = "Loading…";
  try {
    await previous?.release();
    model = await load({ backend: $("backend").value, onProgress: showProgress });
    const { results, elapsed } = await runAndShow(example.inputs);
    $("timing").append(", with warm-up");
    showVerdict(results);
    // The first run also compiles kernels, so a second gives the time worth showing.
    needsRun = elapsed < WORTH_REPEATING_MS || current.some((x, i) => x !== example.inputs[i]);
  } catch (error) {
    $("timing").textContent = "Not running";
    needsRun = false;
    throw error;
  } finally {
    $("progress").hidden = true;
  }
}

/** Catches up with the visitor. Edits made during a run lead to one more run, not one each. */
async function work() {
  if (isBusy) return;
  isBusy = true;
  $("outputs").setAttribute("aria-busy", true);
  while (needsLoad || (needsRun && model)) {
    const mustLoad = needsLoad;
    needsLoad = needsRun = false;
    let isFresh = mustLoad || current.every(Boolean);
    try {
      if (mustLoad) await loadAndCheck();
      else if (isFresh) await runAndShow(current);
      $("error").hidden = true;
    } catch (error) {
      $("error").textContent = error?.message ?? String(error);
      $("error").hidden = isFresh = false;
    }
    $("outputs").classList.toggle("stale", !isFresh);
  }
  $("outputs").setAttribute("aria-busy", false);
  isBusy = false;
}

const requested = new URLSearchParams(location.search).get("backend");
$("backend").value = Object.hasOwn(BACKEND_NAMES, requested) ? requested : "auto";
$("backend").addEventListener("change", () => {
  needsLoad = true;
  work();
});
$("reset").addEventListener("click", () => {
  showInputs();
  needsRun = true;
  work();
});
$("outputs").replaceChildren(...outputs.map((port) => card(port, note("Waiting for the model."))));
showInputs();
work();
