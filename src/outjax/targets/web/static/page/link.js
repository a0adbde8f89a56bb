// The visitor's inputs in the page's address, after the "#", which no server is sent.
// Each is NAME=DTYPE.SIZExSIZE.DATA, with its bytes deflated and in base64url.

import { ARRAY_TYPES } from "../model.js";
import { isSame, product } from "./tensors.js";

const LONGEST_LINK = 500_000;
// Browsers refuse more than about a hundred changes of the address in ten seconds.
const MOST_IN_A_ROW = 20;
const PAUSE_MS = 250;

async function piped(bytes, stream) {
  return new Response(new Response(bytes).body.pipeThrough(stream)).arrayBuffer();
}

async function encode({ data, shape }, port) {
  const bytes = new Uint8Array(await piped(data, new CompressionStream("deflate")));
  const text = btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
  const inUrl = text.replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  return `${port.dtype}.${shape.join("x")}.${inUrl}`;
}

async function decode(entry, port) {
  const [, dtype, sizes, text] = entry.match(/^(\w+)\.([\dx]*)\.([\w-]+)$/);
  const binary = atob(text.replaceAll("-", "+").replaceAll("_", "/"));
  const bytes = Uint8Array.from(binary, (character) => character.charCodeAt(0));
  const data = new ARRAY_TYPES[dtype](await piped(bytes, new DecompressionStream("deflate")));
  const shape = sizes ? sizes.split("x").map(Number) : [];
  const fits = port.shape.every((size, axis) => typeof size === "string" || size === shape[axis]);
  const isWhole = shape.length === port.shape.length && data.length === product(shape);
  if (dtype !== port.dtype || !fits || !isWhole) throw new TypeError("another signature");
  return { data, shape };
}

/** The link's inputs, else the example's, and the names of those that it holds but cannot give. */
export async function readLink(ports, examples) {
  const entries = new URLSearchParams(history.state?.inputs ?? location.hash.slice(1));
  const tensors = [...examples];
  const unread = [];
  for (const [name, entry] of entries) {
    const i = ports.findIndex((port) => port.name === name);
    try {
      if (entry) tensors[i] = await decode(entry, ports[i]);
    } catch {
      unread.push(name);
    }
  }
  return { tensors, unread };
}

const encoded = new WeakMap();
let inARow = 0;
let timer;

/** Gives the link, or null if the inputs are too long for one. A reload keeps them either way. */
export async function writeLink(ports, tensors, examples) {
  const entries = new URLSearchParams();
  for (const [i, tensor] of tensors.entries()) {
    if (isSame(tensor, examples[i])) continue;
    if (!encoded.has(tensor)) encoded.set(tensor, await encode(tensor, ports[i]));
    entries.set(ports[i].name, encoded.get(tensor));
  }
  const inputs = String(entries);
  const fits = inputs.length <= LONGEST_LINK;
  const hash = fits ? inputs : "";

  const write = () => history.replaceState(fits ? null : { inputs }, "", addressWith({ hash }));
  const isHurried = (inARow += 1) > MOST_IN_A_ROW;
  if (!isHurried) write();
  clearTimeout(timer);
  timer = setTimeout(() => {
    inARow = 0;
    if (isHurried) write();
  }, PAUSE_MS);
  return fits ? addressWith({ hash }) : null;
}

/** The page's address with another hash, or other parameters. One that is null is dropped. */
export function addressWith({ hash = location.hash, ...parameters }) {
  const url = Object.assign(new URL(location), { hash });
  for (const [name, value] of Object.entries(parameters)) {
    if (value === null) url.searchParams.delete(name);
    else url.searchParams.set(name, value);
  }
  return url.href;
}
