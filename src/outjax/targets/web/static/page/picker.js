// The editor of an input that is one or more pictures.

import { ARRAY_TYPES } from "../model.js";
import { choice, element } from "./dom.js";
import { imageLayout, layoutOf, pictures } from "./pictures.js";
import { isFloat, product, summarise } from "./tensors.js";
import { chart } from "./views.js";

const IMAGENET = { mean: [0.485, 0.456, 0.406, 0], deviation: [0.229, 0.224, 0.225, 1] };
const THUMBNAIL = 320;

/** How a channel's brightness, from 0 to 1, becomes the model's input. */
const SCALINGS = {
  "0 to 1": (level) => level,
  "−1 to 1": (level) => 2 * level - 1,
  "0 to 255": (level) => Math.round(255 * level),
  ImageNet: (level, channel) => (level - IMAGENET.mean[channel]) / IMAGENET.deviation[channel],
};

/** How much to enlarge a picture across and down, given what would fill the input each way. */
const FITS = {
  "Crop to fill": (across, down) => Array(2).fill(Math.max(across, down)),
  "Whole, with margins": (across, down) => Array(2).fill(Math.min(across, down)),
  "Whole, stretched": (across, down) => [across, down],
};
const OWN_SHAPE = "Whole, in its own shape";

function guessScaling({ low, high }, dtype) {
  if (dtype === "uint8" || (low >= 0 && high > 2)) return "0 to 255";
  return low >= 0 ? "0 to 1" : low >= -1 && high <= 1 ? "−1 to 1" : "ImageNet";
}

/** Through an <img>, which unlike a bitmap may be an SVG. */
async function openPicture(file) {
  const image = new Image();
  image.src = URL.createObjectURL(file);
  try {
    await image.decode();
  } catch {
    throw new Error(`"${file.name.slice(-30)}" is not a picture that this browser can read.`);
  } finally {
    URL.revokeObjectURL(image.src);
  }
  // An SVG need not have a size, and is then as large as CSS makes such things.
  return { image, width: image.naturalWidth || 300, height: image.naturalHeight || 150 };
}

/** The picture in the middle of a canvas, and the share of its width and height that is seen. */
function drawPicture(picture, { width, height, channels }, fit) {
  const context = element("canvas", { width, height }).getContext("2d");
  // Without a channel for it, what is transparent is white, as on paper.
  context.fillStyle = channels === 4 ? "transparent" : "white";
  context.fillRect(0, 0, width, height);
  const [across, down] = fit(width / picture.width, height / picture.height);
  const [w, h] = [picture.width * across, picture.height * down];
  context.imageSmoothingQuality = "high";
  context.drawImage(picture.image, (width - w) / 2, (height - h) / 2, w, h);
  return { context, seen: [Math.min(width / w, 1), Math.min(height / h, 1)] };
}

function writePixels(data, layout, image, context, scale) {
  const pixels = context.getImageData(0, 0, layout.width, layout.height).data;
  for (let pixel = 0; pixel < layout.height * layout.width; pixel += 1) {
    const rgba = pixels.subarray(4 * pixel, 4 * pixel + 4);
    const levels =
      layout.channels > 1 ? rgba : [0.299 * rgba[0] + 0.587 * rgba[1] + 0.114 * rgba[2]];
    for (let channel = 0; channel < layout.channels; channel += 1) {
      data[layout.index(image, pixel, channel)] = scale(levels[channel] / 255, channel);
    }
  }
}

/** The whole picture, dimmed outside the part that is used. */
function cropView(picture, seen) {
  const zoom = THUMBNAIL / Math.max(picture.width, picture.height);
  const [width, height] = [picture.width, picture.height].map((size) => Math.ceil(size * zoom));
  const { context } = drawPicture(picture, { width, height }, FITS["Whole, stretched"]);
  const frame = [
    (width * (1 - seen[0])) / 2,
    (height * (1 - seen[1])) / 2,
    width * seen[0],
    height * seen[1],
  ];
  context.rect(0, 0, width, height);
  context.rect(...frame);
  context.fillStyle = "rgb(0 0 0 / 60%)";
  context.fill("evenodd");
  context.canvas.style.setProperty("--aspect", width / height);
  return Object.assign(context.canvas, { role: "img", ariaLabel: "The crop" });
}

/** The step of a free size such as "8*h", and 0 for one that cannot be chosen by itself. */
function stepOf(port, axis) {
  const size = port.shape[axis];
  const [, factor = 1, name] = String(size).match(/^(?:(\d+)\*)?([a-z_]\w*)$/i) ?? [];
  const isAlone = port.shape.every(
    (other, at) => at === axis || !String(other).split(/\W/).includes(name),
  );
  return name && isAlone ? Number(factor) : 0;
}

export function picturePicker({ port, example, initial, edit, valuesPanel }) {
  const usual = imageLayout(example.shape, port);
  const sides = ["h", "w"].map(usual.axis);
  const isCountFree = example.shape.length > usual.order.length && stepOf(port, 0) === 1;
  let chosen = [];

  const scalings = isFloat(port.dtype) ? Object.keys(SCALINGS) : ["0 to 255"];
  const scaling = choice("Pixel values", scalings, use);
  scaling.select.value = guessScaling(summarise(example.data), port.dtype);
  const isShapeFree = sides.every((axis) => stepOf(port, axis));
  const fit = choice("Fit", [...(isShapeFree ? [OWN_SHAPE] : []), ...Object.keys(FITS)], use);
  const picker = element("input", {
    type: "file",
    accept: "image/*",
    multiple: isCountFree || usual.count > 1,
    "aria-label": `Picture for ${port.name}`,
    onchange: open,
  });
  const [used, crop] = [element("div"), element("div", { class: "crop" })];
  const values = valuesPanel((tensor) => {
    crop.replaceChildren();
    show(tensor);
  });

  function show(tensor) {
    const layout = layoutOf(tensor.shape, usual.order);
    const [low, high] = [0, 1].map((level) => SCALINGS[scaling.select.value](level, 0));
    used.replaceChildren(
      layout ? pictures(tensor.data, layout, { low, high }, port) : chart(tensor, port),
    );
  }

  function chosenShape() {
    const [shape, [first]] = [[...example.shape], chosen];
    if (isCountFree) shape[0] = chosen.length;
    if (fit.select.value !== OWN_SHAPE) return shape;
    // With as many pixels as the example has.
    const zoom = Math.sqrt((usual.height * usual.width) / (first.height * first.width));
    [first.height, first.width].forEach((size, i) => {
      const step = stepOf(port, sides[i]);
      shape[sides[i]] = step * Math.max(1, Math.round((size * zoom) / step));
    });
    return shape;
  }

  function read() {
    const shape = chosenShape();
    const layout = layoutOf(shape, usual.order);
    const tensor = { data: new ARRAY_TYPES[port.dtype](product(shape)), shape };
    const zooms = FITS[fit.select.value] ?? FITS["Whole, stretched"];
    // Too few pictures for a batch are repeated.
    const drawn = Array.from({ length: layout.count }, (_, image) => {
      const { context, seen } = drawPicture(chosen[image % chosen.length], layout, zooms);
      writePixels(tensor.data, layout, image, context, SCALINGS[scaling.select.value]);
      return seen;
    });
    const cut = drawn.findIndex((seen) => product(seen) < 0.99);
    crop.replaceChildren(...(cut < 0 ? [] : [cropView(chosen[cut], drawn[cut])]));
    show(tensor);
    const remarks = [
      cut >= 0 && `Cropped to the middle ${Math.round(100 * product(drawn[cut]))}%.`,
      chosen.length > layout.count && `Only the first ${layout.count} are used.`,
    ];
    return { tensor, remark: remarks.filter(Boolean).join(" ") || "The whole picture is used." };
  }

  function use() {
    if (chosen.length && edit(read)) values.refresh();
  }

  async function open() {
    if (!picker.files.length) return;
    try {
      chosen = await Promise.all([...picker.files].map(openPicture));
      use();
    } catch (error) {
      chosen = [];
      edit(() => {
        throw error;
      });
    }
  }

  show(initial);
  const preview = element("div", { class: "preview picked" }, used, crop);
  const controls = element("div", { class: "row wrap" }, picker, fit.label, scaling.label);
  return [preview, controls, values.details];
}
