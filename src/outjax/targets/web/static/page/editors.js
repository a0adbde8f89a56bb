// An editor for each input, chosen by its type and shape.

import { card, disclosure, element, note } from "./dom.js";
import { SCALINGS, guessScaling, imageLayout, readPixels, writeImage } from "./pictures.js";
import {
  formatExactly,
  formatTensor,
  integerLimits,
  isFloat,
  parseTensor,
  summarise,
} from "./tensors.js";
import { MOST_LISTED, MOST_PRINTED, chart, statistics } from "./views.js";

let editorCount = 0;

/** The card of one input. `onChange(tensor)` follows each edit; an unreadable one gives null. */
export function editor(port, example, onChange) {
  const problem = element("p", { class: "problem", role: "alert", id: `problem-${editorCount++}` });
  let tensor = example;

  /** Takes the tensor that `read` makes, or shows why there is none. */
  function edit(read) {
    try {
      tensor = read();
    } catch (error) {
      problem.textContent = error.message;
      onChange(null);
      return false;
    }
    problem.textContent = "";
    onChange(tensor);
    return true;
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
    control.value = formatTensor(tensor, (value) => formatExactly(value, port.dtype));
    control.addEventListener("input", () => {
      const isValid = edit(() => parseTensor(control.value, port));
      control.setAttribute("aria-invalid", !isValid);
      if (isValid) after(tensor);
    });
    return control;
  }

  return card(port, chooseControls(port, example)({ port, example, edit, field }), problem);
}

function chooseControls(port, { shape }) {
  // A key from jax.random.PRNGKey is a plain pair of uint32.
  if (port.kind === "key" || (port.dtype === "uint32" && String(port.shape) === "2")) return seed;
  if (!shape.length) return port.dtype === "bool" ? checkbox : slider;
  return imageLayout(shape, port) ? imagePicker : array;
}

function enter(control, text) {
  control.value = text;
  control.dispatchEvent(new Event("input"));
}

function checkbox({ port, example, edit }) {
  const box = element("input", { type: "checkbox", checked: Boolean(example.data[0]) });
  box.addEventListener("change", () => edit(() => parseTensor(String(box.checked), port)));
  return element("label", { class: "row" }, box, port.name);
}

/** Round limits that leave the value room on both sides, and keep its sign. */
function sliderRange(value, dtype) {
  const magnitude = Number.isFinite(value) ? Math.abs(value) : 0;
  const unit = 10 ** Math.floor(Math.log10(2 * magnitude || 1));
  const reach = unit * [1, 2, 5, 10].find((factor) => factor * unit >= 2 * magnitude);
  if (isFloat(dtype)) return { min: value > 0 ? 0 : -reach, max: reach, step: unit / 100 };
  const [low, high] = integerLimits(dtype).map(Number);
  const min = value < 0 ? Math.max(-Math.max(reach, 10), low) : 0;
  return { min, max: Math.min(Math.max(reach, 10), high), step: 1 };
}

function slider({ port, example, field }) {
  const range = element("input", { type: "range", "aria-label": `${port.name} slider` });
  function follow({ data }) {
    const value = Number(data[0]);
    if (!range.max || value < Number(range.min) || value > Number(range.max)) {
      Object.assign(range, sliderRange(value, port.dtype));
    }
    range.value = value;
  }
  const text = field("input", { type: "text", class: "scalar" }, follow);
  range.addEventListener("input", () => enter(text, range.value));
  follow(example);
  return element("div", { class: "row" }, range, text);
}

function seed({ example, field }) {
  const text = field("input", { type: "text" });
  function reseed() {
    const data = example.data.map(() => crypto.getRandomValues(new Uint32Array(1))[0]);
    enter(text, formatTensor({ data, shape: example.shape }, String));
  }
  const button = element("button", { type: "button", onclick: reseed }, "New seed");
  return element("div", { class: "row" }, text, button);
}

function array({ port, example, field }) {
  const free = port.shape.filter((size) => typeof size === "string");
  const hint = free.length > 0 && note(`Free size: ${free.join(", ")}. Add or remove values.`);
  if (example.data.length <= MOST_PRINTED) {
    const text = field("textarea", {});
    text.rows = Math.min(8, Math.max(2, text.value.split("\n").length, Math.ceil(text.value.length / 36)));
    return [text, hint];
  }
  const preview = element("div");
  const show = (tensor) => preview.replaceChildren(chart(tensor, port), statistics(tensor.data));
  show(example);
  if (example.data.length > MOST_LISTED) return [preview, note("Too many values to edit as text.")];
  const controls = () => [field("textarea", { rows: 8 }, show), hint].filter(Boolean);
  return [preview, disclosure("Edit values", controls)];
}

function imagePicker({ port, example, edit, field }) {
  const layout = imageLayout(example.shape, port);
  const preview = element("div", {}, chart(example, port));
  const show = (tensor) => preview.replaceChildren(chart(tensor, port));
  const text =
    example.data.length <= MOST_LISTED &&
    disclosure("Edit values", () => field("textarea", { rows: 8 }, show));
  const names = isFloat(port.dtype) ? Object.keys(SCALINGS) : ["0 to 255"];
  const scaling = element("select", { onchange: read }, names.map((name) => element("option", {}, name)));
  scaling.value = guessScaling(summarise(example.data), port.dtype);
  const picker = element("input", {
    type: "file",
    accept: "image/*",
    multiple: layout.count > 1,
    "aria-label": `Picture for ${port.name}`,
    onchange: read,
  });

  async function read() {
    const files = [...picker.files].slice(0, layout.count);
    if (!files.length) return;
    const results = await Promise.allSettled(files.map((file) => readPixels(file, layout)));
    edit(() => {
      const tensor = { data: example.data.slice(), shape: example.shape };
      results.forEach(({ value, reason }, image) => {
        if (reason) throw reason;
        writeImage(tensor.data, layout, image, value, SCALINGS[scaling.value]);
      });
      if (text) text.open = false;
      show(tensor);
      return tensor;
    });
  }

  const controls = [picker, element("label", {}, "Pixel values ", scaling)];
  return [preview, element("div", { class: "row wrap" }, controls), text];
}
