// Showing a tensor as its shape suits: bars, lines, a table or a heat map.

import { element, note, svg } from "./dom.js";
import { blend, legend, paint } from "./pictures.js";
import { digitsFor, formatNumber, formatValue, isFloat, product, summarise } from "./tensors.js";

const MOST_BARS = 128;
const MOST_FLOAT_BARS = 32;
const MOST_LABELS = 12;
const MOST_LINES = 8;
const MOST_POINTS = 2000;
const MOST_CELLS_ACROSS = 1024;
export const MOST_PRINTED = 64;
export const MOST_LISTED = 100_000;

export function statistics(data) {
  const { low, high, mean, notFinite } = summarise(data);
  const digits = digitsFor({ low, high }, 4);
  const parts = Object.entries({ min: low, mean, max: high }).map(
    ([name, value]) => `${name} ${formatNumber(value, digits)}`,
  );
  return note([...parts, ...(notFinite ? [`${notFinite} not finite`] : [])].join(" · "));
}

export function chart({ data, shape }, port) {
  const sizes = shape.filter((size) => size !== 1);
  if (sizes.length <= 1) {
    const limit = isFloat(port.dtype) ? MOST_FLOAT_BARS : MOST_BARS;
    return data.length <= limit ? bars(data, port) : lines(data, 1, data.length, 0, 1, port);
  }
  // More axes fold into two, split where that gives the squarest matrix.
  const splits = sizes.slice(1).map((_, axis) => product(sizes.slice(0, axis + 1)));
  const skew = (rows) => Math.abs(Math.log((rows * rows) / data.length));
  const rows = splits.reduce((best, next) => (skew(next) < skew(best) ? next : best));
  const columns = data.length / rows;
  if (sizes.length === 2) {
    if (rows <= MOST_LABELS && columns <= MOST_LINES) return table(data, rows, columns, port);
    if (columns <= MOST_LINES) return lines(data, columns, rows, 1, columns, port);
    if (rows <= MOST_LINES && columns > MOST_FLOAT_BARS) {
      return lines(data, rows, columns, columns, 1, port);
    }
  }
  return heatMap(data, rows, columns, port);
}

const spans = (texts, name) =>
  element(
    "div",
    { class: name },
    texts.map((text) => element("span", {}, String(text))),
  );

function plot(kind, label, marks, low, high, ticks) {
  const digits = digitsFor({ low, high }, 3);
  const levels = [high, low / 2 + high / 2, low].map((level) => formatNumber(level, digits));
  const attributes = { class: `plot ${kind}`, role: "img", "aria-label": label };
  return element("div", attributes, spans(levels, "levels"), marks, ticks);
}

function bars(data, port) {
  const range = summarise(data);
  const low = Math.min(range.low, 0);
  const high = Math.max(range.high, 0) || Number(low === 0);
  const share = (value) => (100 * value) / (high - low);
  const columns = Array.from(data, (item, i) => {
    const value = Number.isFinite(Number(item)) ? Number(item) : 0;
    const bar = element("div", { class: "bar" });
    bar.style.bottom = `${share(Math.min(value, 0) - low)}%`;
    bar.style.height = `${share(Math.abs(value))}%`;
    return element("div", { title: `${i}: ${formatValue(item, port.dtype)}` }, bar);
  });
  const ticks =
    data.length <= MOST_LABELS
      ? spans([...data.keys()], "ticks each")
      : spans([0, data.length - 1], "ticks");
  const marks = element("div", { class: "marks" }, columns);
  return plot("bars", `Bar chart of ${port.name}`, marks, low, high, ticks);
}

/** `count` series of `length` points; point i of series s is at s * across + i * along. */
function lines(data, count, length, across, along, port) {
  const range = summarise(data);
  const margin = range.low === range.high ? Math.max(1, Math.abs(range.low) / 1e6) : 0;
  const [low, high] = [range.low - margin, range.high + margin];
  const step = Math.ceil(length / MOST_POINTS);
  const paths = Array.from({ length: count }, (_, series) => {
    let [path, pen] = ["", "M"];
    for (let start = 0; start < length; start += step) {
      // Both extremes of each stretch, so that thinning a long series keeps its peaks.
      const stretch = summarise(
        Array.from(
          { length: Math.min(step, length - start) },
          (_, i) => data[series * across + (start + i) * along],
        ),
      );
      const isGap = Number.isNaN(stretch.mean);
      for (const value of isGap ? [] : new Set([stretch.low, stretch.high])) {
        path += `${pen}${start} ${((100 * (high - value)) / (high - low)).toFixed(2)}`;
        pen = "L";
      }
      if (isGap) pen = "M";
    }
    return svg("path", { d: path, class: `series-${series}` });
  });
  const box = { class: "marks", viewBox: `0 0 ${length - 1} 100`, preserveAspectRatio: "none" };
  const ticks = spans([0, length - 1], "ticks");
  const figure = plot(
    "lines",
    `Line chart of ${port.name}`,
    svg("svg", box, paths),
    low,
    high,
    ticks,
  );
  if (count > 1) {
    const names = paths.map((_, s) => (along === 1 ? `[${s}, :]` : `[:, ${s}]`));
    const keys = names.map((name, s) =>
      element("span", { class: `series-${s}` }, element("i"), name),
    );
    figure.append(element("div", { class: "legend" }, keys));
  }
  return figure;
}

function table(data, rows, columns, port) {
  const digits = digitsFor(summarise(data), 4);
  const cell = (value) => element("td", {}, formatValue(value, port.dtype, digits));
  const row = (_, r) =>
    element("tr", {}, Array.from(data.subarray(r * columns, (r + 1) * columns), cell));
  return element(
    "table",
    { class: "values", "aria-label": port.name },
    Array.from({ length: rows }, row),
  );
}

const RAMP = [
  [22, 24, 70],
  [48, 84, 190],
  [54, 170, 170],
  [250, 232, 130],
];
const NOT_FINITE = [220, 50, 90];

function heatMap(data, rows, columns, port) {
  const { low, high } = summarise(data);
  const [height, width] = [rows, columns].map((size) => Math.min(size, MOST_CELLS_ACROSS));
  const canvas = paint(height, width, `Heat map of ${port.name}`, (pixel) => {
    const row = Math.floor((Math.floor(pixel / width) * rows) / height);
    const value = Number(data[row * columns + Math.floor(((pixel % width) * columns) / width)]);
    return Number.isFinite(value) ? blend(RAMP, (value - low) / (high - low || 1)) : NOT_FINITE;
  });
  const scale = legend(`${rows} × ${columns}`, { low, high }, RAMP);
  return element("div", { class: "heat" }, canvas, scale);
}
