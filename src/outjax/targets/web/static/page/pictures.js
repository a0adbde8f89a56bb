// Tensors as pictures, and picture files as tensors.

import { element } from "./dom.js";
import { isFloat, product } from "./tensors.js";

const CHANNELS = [1, 3, 4];
const SHORTEST_SIDE = 8;

/** Where the pixels are in a tensor that has the shape of one or more images, else null. */
export function imageLayout(shape, port) {
  if (port.kind !== "array" || !(isFloat(port.dtype) || port.dtype === "uint8")) return null;
  const isPicture = (height, width, aspect) =>
    Math.min(height, width) >= SHORTEST_SIDE &&
    Math.max(height, width) <= aspect * Math.min(height, width);
  const layout = (axes, height, width, channels, channelsLast) => ({
    count: product(shape.slice(0, -axes)),
    height,
    width,
    channels,
    index: (image, pixel, channel) =>
      image * height * width * channels +
      (channelsLast ? pixel * channels + channel : channel * height * width + pixel),
  });
  if (shape.length === 3 || shape.length === 4) {
    const [a, b, c] = shape.slice(-3);
    // Without a batch axis, time × chains × 3 is as likely as a long thin picture.
    const aspect = shape.length === 4 ? 8 : 2.5;
    if (CHANNELS.includes(c) && isPicture(a, b, aspect)) return layout(3, a, b, c, true);
    if (CHANNELS.includes(a) && isPicture(b, c, 2.5)) return layout(3, b, c, a, false);
  }
  const [height, width] = shape.slice(-2);
  const isGrey = shape.length === 2 || (shape.length === 3 && height === width);
  if (isGrey && height >= 16 && isPicture(height, width, 1.8)) return layout(2, height, width, 1, true);
  return null;
}

/** A canvas whose pixels are `colour(pixel)`, each [red, green, blue] or with alpha too. */
export function paint(height, width, label, colour) {
  const canvas = element("canvas", { width, height, role: "img", "aria-label": label });
  const image = new ImageData(width, height);
  image.data.fill(255);
  for (let pixel = 0; pixel < height * width; pixel += 1) image.data.set(colour(pixel), 4 * pixel);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

export function drawImage(data, layout, image, [black, white], label) {
  const level = (pixel, channel) =>
    (255 * (data[layout.index(image, pixel, channel)] - black)) / (white - black || 1);
  const channels = layout.channels === 1 ? [0, 0, 0] : [0, 1, 2, 3].slice(0, layout.channels);
  return paint(layout.height, layout.width, label, (pixel) => channels.map((c) => level(pixel, c)));
}

const IMAGENET = { mean: [0.485, 0.456, 0.406, 0], deviation: [0.229, 0.224, 0.225, 1] };

/** How a channel's brightness, from 0 to 1, becomes the model's input. */
export const SCALINGS = {
  "0 to 1": (level) => level,
  "−1 to 1": (level) => 2 * level - 1,
  "0 to 255": (level) => Math.round(255 * level),
  ImageNet: (level, channel) => (level - IMAGENET.mean[channel]) / IMAGENET.deviation[channel],
};

export function guessScaling({ low, high }, dtype) {
  if (dtype === "uint8" || (low >= 0 && high > 2)) return "0 to 255";
  return low >= 0 ? "0 to 1" : low >= -1 && high <= 1 ? "−1 to 1" : "ImageNet";
}

/** The RGBA bytes of a picture file, scaled and cropped to fill the size. */
export async function readPixels(file, { height, width }) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`"${file.name}" is not a picture that this browser can read.`);
  });
  const context = element("canvas", { width, height }).getContext("2d");
  const zoom = Math.max(width / bitmap.width, height / bitmap.height);
  const [w, h] = [bitmap.width * zoom, bitmap.height * zoom];
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, (width - w) / 2, (height - h) / 2, w, h);
  return context.getImageData(0, 0, width, height).data;
}

export function writeImage(data, layout, image, pixels, scale) {
  for (let pixel = 0; pixel < layout.height * layout.width; pixel += 1) {
    const rgba = pixels.subarray(4 * pixel, 4 * pixel + 4);
    const levels = layout.channels > 1 ? rgba : [0.299 * rgba[0] + 0.587 * rgba[1] + 0.114 * rgba[2]];
    for (let channel = 0; channel < layout.channels; channel += 1) {
      data[layout.index(image, pixel, channel)] = scale(levels[channel] / 255, channel);
    }
  }
}
