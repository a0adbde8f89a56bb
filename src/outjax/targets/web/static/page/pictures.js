// Tensors as pictures.

import { element, note } from "./dom.js";
import { digitsFor, formatNumber, isFloat, product, roundUp } from "./tensors.js";

const CHANNELS = [1, 3, 4];
const SHORTEST_SIDE = 8;
const MOST_PICTURES = 8;
const USUAL_RANGES = [
  { low: 0, high: 1 },
  { low: -1, high: 1 },
  { low: 0, high: 255 },
];

/** Of a shape whose last axes are these: "hw", "hwc" or "chw". */
export function layoutOf(shape, order) {
  const axis = (name) => shape.length - order.length + order.indexOf(name);
  const [height, width] = [shape[axis("h")], shape[axis("w")]];
  const channels = order === "hw" ? 1 : shape[axis("c")];
  if (!CHANNELS.includes(channels) || !product(shape)) return null;
  const index = (image, pixel, channel) =>
    image * height * width * channels +
    (order === "chw" ? channel * height * width + pixel : pixel * channels + channel);
  const count = product(shape.slice(0, -order.length));
  return { order, axis, count, height, width, channels, index };
}

/** Where the pixels are in a tensor that has the shape of one or more images, else null. */
export function imageLayout(shape, port) {
  if (port.kind !== "array" || !(isFloat(port.dtype) || port.dtype === "uint8")) return null;
  const isPicture = (height, width, aspect) =>
    Math.min(height, width) >= SHORTEST_SIDE &&
    Math.max(height, width) <= aspect * Math.min(height, width);
  if (shape.length === 3 || shape.length === 4) {
    const [a, b, c] = shape.slice(-3);
    // Without a batch axis, time × chains × 3 is as likely as a long thin picture.
    const aspect = shape.length === 4 ? 8 : 2.5;
    if (CHANNELS.includes(c) && isPicture(a, b, aspect)) return layoutOf(shape, "hwc");
    if (CHANNELS.includes(a) && isPicture(b, c, 2.5)) return layoutOf(shape, "chw");
  }
  const [height, width] = shape.slice(-2);
  const isGrey = shape.length === 2 || (shape.length === 3 && height === width);
  if (isGrey && height >= 16 && isPicture(height, width, 1.8)) return layoutOf(shape, "hw");
  return null;
}

/** A canvas whose pixels are `colour(pixel)`, each [red, green, blue] or with alpha too. */
export function paint(height, width, label, colour) {
  const canvas = element("canvas", { width, height, role: "img", "aria-label": label });
  canvas.style.setProperty("--aspect", width / height);
  const image = new ImageData(width, height);
  image.data.fill(255);
  for (let pixel = 0; pixel < height * width; pixel += 1) image.data.set(colour(pixel), 4 * pixel);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

/** The colours of a range of values, after a caption. */
export function legend(caption, range, colours) {
  const [low, high] = [range.low, range.high].map((level) =>
    element("span", {}, formatNumber(level, digitsFor(range, 3))),
  );
  const levels = Array.from({ length: 64 }, (_, i) => blend(colours, i / 63));
  const ramp = paint(1, levels.length, "Scale", (pixel) => levels[pixel]);
  ramp.className = "ramp";
  return element("div", { class: "legend scale" }, element("span", {}, caption), low, ramp, high);
}

/** The colour at this share of the way through some colours. */
export function blend(colours, share) {
  const position = (colours.length - 1) * share;
  const stop = Math.min(Math.floor(position), colours.length - 2);
  return colours[stop].map(
    (level, c) => level + (position - stop) * (colours[stop + 1][c] - level),
  );
}

/** The values to draw as black and white: a usual pair if these values suit it, else round ones. */
export function pictureRange({ low, high }, dtype) {
  if (dtype === "uint8") return { low: 0, high: 255 };
  const reach = Math.max(-low, high);
  const suits = (range) =>
    low >= range.low && high <= range.high && (!reach || reach >= range.high / 10);
  const usual = USUAL_RANGES.find(suits);
  if (usual) return usual;
  if (low < high && high - low < reach / 4) return { low, high };
  return { low: low < 0 ? -roundUp(-low) : 0, high: high > 0 ? roundUp(high) : 0 };
}

export function drawImage(data, layout, image, { low, high }, label) {
  const level = (pixel, channel) =>
    (255 * (data[layout.index(image, pixel, channel)] - low)) / (high - low || 1);
  const channels = layout.channels === 1 ? [0, 0, 0] : [0, 1, 2, 3].slice(0, layout.channels);
  return paint(layout.height, layout.width, label, (pixel) => channels.map((c) => level(pixel, c)));
}

export function pictures(data, layout, range, port) {
  const canvases = Array.from({ length: Math.min(layout.count, MOST_PICTURES) }, (_, image) =>
    drawImage(data, layout, image, range, `Picture ${image + 1} of ${port.name}`),
  );
  const more =
    layout.count > MOST_PICTURES && note(`The first ${MOST_PICTURES} of ${layout.count}`);
  return element("div", { class: `pictures${layout.count > 1 ? " several" : ""}` }, canvases, more);
}
