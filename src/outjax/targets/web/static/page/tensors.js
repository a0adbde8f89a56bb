// Reading, printing and comparing tensors: {data, shape} with a typed array.

import { ARRAY_TYPES } from "../model.js";

export const product = (sizes) => sizes.reduce((a, b) => a * b, 1);
export const isFloat = (dtype) => dtype.startsWith("float");

/** The least, greatest and mean of the finite values, and how many others there are. */
export function summarise(data) {
  let [low, high, sum, count] = [Infinity, -Infinity, 0, 0];
  for (const item of data) {
    const value = Number(item);
    if (!Number.isFinite(value)) continue;
    low = Math.min(low, value);
    high = Math.max(high, value);
    sum += value;
    count += 1;
  }
  if (!count) low = high = 0;
  return { low, high, mean: count ? sum / count : NaN, notFinite: data.length - count };
}

export function formatNumber(value, digits = 5) {
  if (typeof value === "bigint" || (Number.isInteger(value) && Math.abs(value) < 1e10)) {
    return String(value);
  }
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "nan" : value > 0 ? "inf" : "-inf";
  const rounded = Number(value.toPrecision(digits));
  const isExtreme = Math.abs(rounded) >= 1e7 || Math.abs(rounded) < 1e-4;
  return isExtreme ? rounded.toExponential() : String(rounded);
}

export function formatValue(value, dtype, digits) {
  return dtype === "bool" ? String(Boolean(value)) : formatNumber(value, digits);
}

/** The shortest text that reads back as the same value. */
export function formatExactly(value, dtype) {
  if (!isFloat(dtype) || !Number.isFinite(value)) return formatValue(value, dtype);
  for (let digits = 1; ; digits += 1) {
    const text = formatNumber(value, digits);
    if (ARRAY_TYPES[dtype].of(Number(text))[0] === value) return text;
  }
}

/** Nested brackets, as NumPy prints them. */
export function formatTensor({ data, shape }, format) {
  function nest(axis, start) {
    if (axis === shape.length) return format(data[start]);
    const stride = product(shape.slice(axis + 1));
    const items = Array.from({ length: shape[axis] }, (_, i) => nest(axis + 1, start + i * stride));
    return `[${items.join(axis === shape.length - 1 ? ", " : `,\n${" ".repeat(axis + 1)}`)}]`;
  }
  return nest(0, 0);
}

const WORDS = { nan: NaN, inf: Infinity, infinity: Infinity };

export function integerLimits(dtype) {
  const span = 1n << BigInt(8 * ARRAY_TYPES[dtype].BYTES_PER_ELEMENT);
  return dtype.startsWith("u") ? [0n, span - 1n] : [-span / 2n, span / 2n - 1n];
}

function parseValue(token, dtype) {
  const text = token.toLowerCase().replaceAll("−", "-");
  if (dtype === "bool") {
    if (!["true", "1", "false", "0"].includes(text)) throw new Error(`"${token}" is not true or false.`);
    return Number(text === "true" || text === "1");
  }
  if (isFloat(dtype)) {
    const word = text.replace(/^[-+]/, "");
    if (Object.hasOwn(WORDS, word)) return text.startsWith("-") ? -WORDS[word] : WORDS[word];
    if (Number.isNaN(Number(text))) throw new Error(`"${token}" is not a number.`);
    return Number(text);
  }
  const digits = text.match(/^([-+]?\d+)(\.0*)?$/)?.[1];
  if (digits === undefined) throw new Error(`"${token}" is not a whole number.`);
  const [value, [low, high]] = [BigInt(digits), integerLimits(dtype)];
  if (value < low || value > high) throw new Error(`${token} is outside ${low} to ${high}.`);
  return dtype.endsWith("64") ? value : Number(value);
}

/** Nested lists of tokens. Without brackets, several lines are the rows of a matrix. */
function parseLists(text, rank) {
  const words = (line) => line.match(/[[\]()]|[^\s,;[\]()]+/g) ?? [];
  if (!/[[\]()]/.test(text)) {
    const rows = text.split(/[\n;]/).map(words).filter((row) => row.length);
    return rank > 1 && rows.length > 1 ? rows : rows.flat();
  }
  const open = [[]];
  for (const word of words(text)) {
    if ("[(".includes(word)) open.push([]);
    else if (!"])".includes(word)) open.at(-1).push(word);
    else if (open.length > 1) open.at(-2).push(open.pop());
    else throw new Error("A closing bracket has no opening one.");
  }
  if (open.length > 1) throw new Error("A bracket is not closed.");
  return open[0].length === 1 && Array.isArray(open[0][0]) ? open[0][0] : open[0];
}

function shapeOf(lists) {
  if (!Array.isArray(lists)) return [];
  const shapes = lists.map(shapeOf);
  if (shapes.some((shape) => String(shape) !== String(shapes[0]))) {
    throw new Error("The rows differ in length.");
  }
  return [lists.length, ...(shapes[0] ?? [])];
}

/** A tensor from text. Outer brackets may be left out; the model checks the shape. */
export function parseTensor(text, port) {
  const lists = parseLists(text, port.shape.length);
  const values = lists.flat(Infinity).map((token) => parseValue(token, port.dtype));
  if (!values.length && !port.shape.includes(0)) throw new Error("Enter a value.");
  let shape = shapeOf(lists);
  const isFixed = port.shape.every(Number.isInteger);
  if (isFixed && shape.length === 1 && values.length === product(port.shape)) shape = port.shape;
  while (shape.length < port.shape.length) shape = [1, ...shape];
  return { data: ARRAY_TYPES[port.dtype].from(values), shape };
}

/**
 * Whether outputs are JAX's, and their largest error. Integers are exact, and floats are within
 * `tolerance` of the largest expected magnitude.
 */
export function compare(actual, expected, ports, tolerance) {
  let [matches, largestError] = [true, 0];
  expected.forEach(({ data, shape }, index) => {
    if (String(shape) !== String(actual[index].shape)) [matches, largestError] = [false, Infinity];
    const { low, high } = summarise(data);
    const allowed = isFloat(ports[index].dtype) ? tolerance * Math.max(-low, high, 1e-2) : -1;
    data.forEach((wanted, i) => {
      const found = actual[index].data[i];
      if (found === wanted || Object.is(found, wanted)) return;
      const error = Math.abs(Number(found) - Number(wanted));
      largestError = Math.max(largestError, Number.isNaN(error) ? Infinity : error);
      matches &&= error <= allowed;
    });
  });
  return { matches, largestError };
}
