// Taking a result away: to the clipboard, or as a CSV or PNG file.

import { element } from "./dom.js";
import { drawImage } from "./pictures.js";

const ZOOM = 2;
const MARGIN = 16;

/** Gives a word for how it went. */
export async function copyText(text) {
  try {
    await navigator.clipboard.writeText(text);
    return "Copied";
  } catch {
    // A page served by plain HTTP has no `clipboard`.
    const supply = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", supply);
    const isCopied = document.execCommand("copy");
    document.removeEventListener("copy", supply);
    return isCopied ? "Copied" : "Refused";
  }
}

function download(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** A vector is a column. Otherwise the last axis runs across, and the others down. */
export function downloadCsv({ data, shape }, format, name) {
  const columns = shape.length > 1 ? shape.at(-1) : 1;
  const lines = Array.from({ length: data.length / columns || 0 }, (_, row) => {
    const values = data.subarray(row * columns, (row + 1) * columns);
    return `${Array.from(values, (value) => format(value)).join(",")}\r\n`;
  });
  download(new Blob([lines.join("")], { type: "text/csv" }), `${name}.csv`);
}

export function downloadPng(canvas, name) {
  canvas.toBlob((blob) => download(blob, `${name}.png`));
}

/** All the pictures of a tensor, pixel for pixel, in a grid. */
export function sheetOfPictures(data, layout, range) {
  const { count, width, height } = layout;
  const across = Math.ceil(Math.sqrt(count));
  const sheet = element("canvas", {
    width: across * width,
    height: Math.ceil(count / across) * height,
  });
  for (let image = 0; image < count; image += 1) {
    const corner = [(image % across) * width, Math.floor(image / across) * height];
    sheet.getContext("2d").drawImage(drawImage(data, layout, image, range, ""), ...corner);
  }
  return sheet;
}

/** A chart as it looks on the page, with its labels. */
export function snapshot(figure) {
  const whole = figure.getBoundingClientRect();
  const [width, height] = [whole.width, whole.height].map((size) => ZOOM * (size + 2 * MARGIN));
  const canvas = element("canvas", { width: Math.ceil(width), height: Math.ceil(height) });
  const context = canvas.getContext("2d");
  context.fillStyle = getComputedStyle(figure.closest(".card")).backgroundColor;
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.setTransform(ZOOM, 0, 0, ZOOM, ZOOM * (MARGIN - whole.x), ZOOM * (MARGIN - whole.y));
  Object.assign(context, { textBaseline: "middle", imageSmoothingEnabled: false });
  for (const node of figure.querySelectorAll("*")) drawNode(context, node);
  return canvas;
}

function drawNode(context, node) {
  const [style, { x, y, width, height }] = [getComputedStyle(node), node.getBoundingClientRect()];
  if (node instanceof HTMLCanvasElement) {
    context.drawImage(node, x, y, width, height);
  } else if (node instanceof SVGPathElement) {
    const path = new Path2D();
    path.addPath(new Path2D(node.getAttribute("d")), node.getScreenCTM());
    Object.assign(context, { strokeStyle: style.stroke, lineWidth: parseFloat(style.strokeWidth) });
    context.stroke(path);
  } else if (node.matches(".marks")) {
    context.fillStyle = style.borderTopColor;
    for (const share of [0, 0.5, 1]) context.fillRect(x, y + share * (height - 1), width, 1);
  } else if (!node.hasChildNodes()) {
    context.fillStyle = style.backgroundColor;
    context.fillRect(x, y, width, height);
  }
  for (const text of [...node.childNodes].filter((child) => child instanceof Text)) {
    const range = new Range();
    range.selectNode(text);
    const box = range.getBoundingClientRect();
    Object.assign(context, {
      fillStyle: style.color,
      font: `${style.fontSize} ${style.fontFamily}`,
    });
    context.fillText(text.data, box.x, box.y + box.height / 2);
  }
}
