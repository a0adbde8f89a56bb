// The inputs that each function was exported with, and JAX's outputs for them.

import { ARRAY_TYPES, signatures } from "../model.js";
import { product } from "./tensors.js";

async function get(name) {
  const response = await fetch(new URL(name, import.meta.url));
  if (!response.ok) throw new Error(`cannot download ${name} (HTTP status ${response.status})`);
  return response;
}

/** Of the function with this name, or else of the first. `names` lists them all. */
export async function loadExample(name) {
  const layouts = await (await get("example.json")).json();
  const layout = layouts.find((each) => each.name === name) ?? layouts[0];
  const bytes = await (await get(layout.file)).arrayBuffer();
  const read = (side) =>
    layout[side].map(({ offset, shape }, i) => {
      const Data = ARRAY_TYPES[signatures[layout.name][side][i].dtype];
      return { data: new Data(bytes, offset, product(shape)), shape };
    });
  const names = layouts.map((each) => each.name);
  return { ...layout, inputs: read("inputs"), outputs: read("outputs"), names };
}
