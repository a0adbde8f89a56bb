// The inputs that the function was exported with, and JAX's outputs for them.

import { ARRAY_TYPES, inputs, outputs } from "../model.js";
import { product } from "./tensors.js";

async function get(name) {
  const response = await fetch(new URL(name, import.meta.url));
  if (!response.ok) throw new Error(`cannot download ${name} (HTTP status ${response.status})`);
  return response;
}

export async function loadExample() {
  const [layout, bytes] = await Promise.all([
    get("example.json").then((response) => response.json()),
    get("example.bin").then((response) => response.arrayBuffer()),
  ]);
  const read = (entries, ports) =>
    entries.map(({ offset, shape }, i) => ({
      data: new ARRAY_TYPES[ports[i].dtype](bytes, offset, product(shape)),
      shape,
    }));
  return {
    inputs: read(layout.inputs, inputs),
    outputs: read(layout.outputs, outputs),
    tolerance: layout.tolerance,
  };
}
