// The card of an output. It outlives each result, so that what the visitor has opened stays open.

import { button, card, disclosure, element, flash, note } from "./dom.js";
import { imageLayout, layoutOf, legend, pictureRange, pictures } from "./pictures.js";
import { copyText, downloadCsv, downloadPng, sheetOfPictures, snapshot } from "./saving.js";
import { digitsFor, formatExactly, formatTensor, formatValue, summarise } from "./tensors.js";
import { MOST_LISTED, MOST_PRINTED, chart, statistics } from "./views.js";

const GREYS = [
  [0, 0, 0],
  [255, 255, 255],
];

/** `example` is JAX's output for the example. It sets the scale of pictures, for all results. */
export function result(port, example) {
  const order = imageLayout(example.shape, port)?.order;
  const exampleRange = pictureRange(summarise(example.data), port.dtype);
  let tensor = null;
  let draw = null; // makes the canvas to download

  const figure = element("div", { class: "figure" }, note("Waiting for the model."));
  const summary = element("div");
  const listing = element("pre", { class: "values", tabindex: 0 });
  const values = disclosure("Values", listed);
  const stretch = element("input", { type: "checkbox", onchange: () => show(tensor) });
  const stretching = element("label", { class: "note", hidden: true }, stretch, " Full contrast");

  const action = (label, verb, act) =>
    button(label, act, {
      "aria-label": `${verb} ${port.name}${verb === label ? "" : ` as ${label}`}`,
    });
  const exactly = (value) => formatExactly(value, port.dtype);
  const copy = action("Copy", "Copy", async () =>
    flash(copy, await copyText(formatTensor(tensor, exactly))),
  );
  const csv = action("CSV", "Download", () => downloadCsv(tensor, exactly, port.name));
  const png = action("PNG", "Download", () => downloadPng(draw(), port.name));
  const actions = element("fieldset", { class: "actions", disabled: true }, copy, csv, png);

  function listed() {
    const digits = digitsFor(summarise(tensor.data), 5);
    listing.textContent = formatTensor(tensor, (value) => formatValue(value, port.dtype, digits));
    return listing;
  }

  function drawPictures(layout) {
    const own = summarise(tensor.data);
    const range = stretch.checked ? own : exampleRange;
    const isClipped = own.low < range.low || own.high > range.high;
    const caption = `${layout.width} × ${layout.height}${isClipped ? ", clipped" : ""}`;
    draw = () => sheetOfPictures(tensor.data, layout, range);
    return [pictures(tensor.data, layout, range, port), legend(caption, range, GREYS)];
  }

  function drawChart() {
    const drawn = chart(tensor, port);
    draw = () => snapshot(drawn);
    return drawn.tagName === "TABLE"
      ? element("div", { class: "scroll", tabindex: 0 }, drawn)
      : drawn;
  }

  function show(shown) {
    const { data, shape } = (tensor = shown);
    const isPlain = data.length <= 1 || port.kind === "key";
    const layout = !isPlain && (order ? layoutOf(shape, order) : imageLayout(shape, port));
    if (data.length === 1) {
      figure.replaceChildren(
        element("p", { class: "number values" }, formatValue(data[0], port.dtype, 7)),
      );
    } else
      figure.replaceChildren(
        ...[isPlain ? [] : layout ? drawPictures(layout) : drawChart()].flat(),
      );

    const isShown = data.length === 1 || Boolean(figure.querySelector("table"));
    const isShort = isPlain || data.length <= MOST_PRINTED;
    values.details.hidden = isShown || isShort || data.length > MOST_LISTED;
    if (!values.details.hidden) values.refresh();
    summary.replaceChildren(...(isShown ? [] : [isShort ? listed() : statistics(data)]));
    stretching.hidden = !layout;
    png.hidden = isPlain;
  }

  values.details.hidden = true;
  png.hidden = example.data.length <= 1;
  return {
    card: card(port, actions, figure, summary, stretching, values.details),
    show,
    allowSaving: (isAllowed) => (actions.disabled = !isAllowed),
  };
}
