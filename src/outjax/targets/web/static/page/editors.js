// An editor for each input, chosen by its type and shape.

import { button, card, disclosure, element, note } from "./dom.js";
import { parseKey, parseTensor } from "./parsing.js";
import { picturePicker } from "./picker.js";
import { imageLayout } from "./pictures.js";
import { describeShape } from "./shapes.js";
import { formatExactly, formatTensor, integerLimits, isFloat, roundUp } from "./tensors.js";
import { MOST_LISTED, MOST_PRINTED, chart, statistics } from "./views.js";

let editorCount = 0;

// A key from jax.random.PRNGKey is a plain pair of uint32.
const isKey = (port) =>
  port.kind === "key" || (port.dtype === "uint32" && String(port.shape) === "2");

/** The `card` of one input, with its last readable `tensor`. `onEdit` follows each edit. */
export function editor(port, { example, initial, seedBits }, onEdit) {
  const problem = element("p", { class: "problem", role: "alert", id: `problem-${editorCount++}` });
  const hint = element("p", { class: "hint" });
  // A place of their own, so that no field moves when one appears.
  const messages = element("div", { class: "messages" }, problem, hint);
  const state = {
    tensor: initial,
    isReadable: true,
    /** For what is wrong with this input beside the others. */
    complain: (text) => state.isReadable && showProblem(text),
  };

  function showProblem(text) {
    if (problem.textContent !== text) problem.textContent = text;
    for (const control of state.card.querySelectorAll("[aria-describedby]")) {
      control.setAttribute("aria-invalid", Boolean(text));
    }
  }

  function showHint(remark) {
    const isFree = port.shape.some((size) => typeof size === "string");
    const usual = isKey(port) ? "A seed, or a key's two numbers." : "";
    const size = `${describeShape(state.tensor.shape)}. `;
    hint.textContent = remark ?? (isFree ? `${size}You may add or remove some.` : usual);
  }

  /** Takes the {tensor, remark} that `read` gives, or shows why there is none. */
  function edit(read) {
    try {
      const { tensor, remark } = read();
      Object.assign(state, { tensor, isReadable: true });
      showHint(remark);
      showProblem("");
    } catch (error) {
      state.isReadable = false;
      showProblem(error.message);
    }
    onEdit();
    return state.isReadable;
  }

  /** A text control that holds the tensor; `after` follows each readable edit. */
  function field(tag, attributes, after = () => {}) {
    const control = element(tag, {
      "aria-label": port.name,
      "aria-describedby": problem.id,
      autocomplete: "off",
      autocapitalize: "off",
      spellcheck: "false",
      ...attributes,
    });
    control.value = formatInput(state.tensor, port);
    // Pinned outputs might cover the place of its messages.
    control.addEventListener("focus", () => messages.scrollIntoView({ block: "nearest" }));
    control.addEventListener("input", (event) => {
      const parse = isKey(port) ? parseKey : parseTensor;
      if (edit(() => parse(control.value, port, seedBits))) after(state.tensor, event);
    });
    return control;
  }

  /** For a tensor that is shown as something else, and may be too large for text. */
  function valuesPanel(after) {
    return disclosure("Edit values", () =>
      state.tensor.data.length > MOST_LISTED
        ? note("Too many values to edit as text.")
        : field("textarea", { rows: 8 }, after),
    );
  }

  const controls = chooseControls(
    port,
    example,
  )({ port, example, initial, edit, field, valuesPanel });
  state.card = card(port, controls, messages);
  showHint();
  return state;
}

function formatInput(tensor, port) {
  const isSeed = isKey(port) && tensor.data.length === 2 && tensor.data[0] === 0;
  if (isSeed && port.shape.length === 1) return String(tensor.data[1]);
  return formatTensor(tensor, (value) => formatExactly(value, port.dtype));
}

function chooseControls(port, { shape }) {
  if (isKey(port)) return seed;
  if (!shape.length) return port.dtype === "bool" ? checkbox : slider;
  return imageLayout(shape, port) ? picturePicker : array;
}

function enter(control, text) {
  control.value = text;
  control.dispatchEvent(new CustomEvent("input", { detail: "entered" }));
}

function checkbox({ port, initial, edit }) {
  const box = element("input", { type: "checkbox", checked: Boolean(initial.data[0]) });
  box.addEventListener("change", () => edit(() => parseTensor(String(box.checked), port)));
  return element("label", { class: "row" }, box, port.name);
}

/** Round limits that leave the value room on both sides, and keep its sign. */
function sliderRange(value, dtype) {
  const reach = roundUp(Math.min(2 * Math.abs(value), 1e308) || 1);
  const step = Number(`1e${Math.ceil(Math.log10(reach)) - 3}`);
  if (isFloat(dtype)) return { min: value > 0 ? 0 : -reach, max: reach, step };
  const [low, high] = integerLimits(dtype).map(Number);
  const min = value < 0 ? Math.max(-Math.max(reach, 10), low) : 0;
  return { min, max: Math.min(Math.max(reach, 10), high), step: 1 };
}

function slider({ port, example, initial, field }) {
  const range = element("input", { type: "range", "aria-label": `${port.name} slider` });
  const finite = ({ data }) => (Number.isFinite(Number(data[0])) ? Number(data[0]) : 0);
  const home = sliderRange(finite(example), port.dtype);

  /** The range is the example's while that suits what is typed, and never depends on the past. */
  function follow(tensor, event) {
    if (event?.detail === "entered") return;
    const value = finite(tensor);
    const isLost = value !== 0 && Math.abs(value) < home.max / 50;
    const isHome = value >= home.min && value <= home.max && !isLost;
    Object.assign(range, isHome ? home : sliderRange(value, port.dtype), { value });
  }
  const text = field("input", { type: "text", class: "scalar" }, follow);
  range.addEventListener("input", () => enter(text, range.value));
  follow(initial);
  return element("div", { class: "row" }, range, text);
}

function seed({ port, example, field }) {
  const text = field("input", { type: "text" });
  function reseed() {
    const data = crypto.getRandomValues(new Uint32Array(example.data.length));
    // One key gets a seed that is short enough to note down.
    if (data.length === 2) data.set([0, data[1] % 1e6]);
    enter(text, formatInput({ data, shape: example.shape }, port));
  }
  return element("div", { class: "row" }, text, button("New seed", reseed));
}

function array({ port, example, initial, field, valuesPanel }) {
  if (example.data.length <= MOST_PRINTED) {
    const text = field("textarea", {});
    const lines = Math.max(text.value.split("\n").length, Math.ceil(text.value.length / 36));
    text.rows = Math.min(8, Math.max(2, lines));
    return text;
  }
  const preview = element("div", { class: "preview" });
  const show = (tensor) => preview.replaceChildren(chart(tensor, port), statistics(tensor.data));
  show(initial);
  return [preview, valuesPanel(show).details];
}
