// Printing and comparing tensors: {data, shape} with a typed array.

import { ARRAY_TYPES } from "../model.js";

const MOST_DIGITS = { float16: 5, float32: 9 };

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

/** `digits`, and one more for each leading digit that all the values in a range share. */
export function digitsFor({ low, high }, digits) {
  const shared = Math.floor(Math.log10(Math.max(-low, high) / (high - low)));
  return Number.isFinite(shared) ? Math.min(digits + Math.max(shared, 0), 17) : digits;
}

/** The least of 1, 2 or 5 times a power of ten that reaches a positive number. */
export function roundUp(value) {
  const exponent = Math.floor(Math.log10(value));
  return [1, 2, 5, 10].map((factor) => Number(`${factor}e${exponent}`)).find((x) => x >= value);
}

export function formatValue(value, dtype, digits) {
  if (dtype === "bool") return String(Boolean(value));
  return formatNumber(value, Math.min(digits ?? 5, MOST_DIGITS[dtype] ?? Infinity));
}

/** The shortest text that reads back as the same value. */
export function formatExactly(value, dtype) {
  if (!isFloat(dtype) || !Number.isFinite(value)) return formatValue(value, dtype);
  if (dtype === "float64") return String(value);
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

export function integerLimits(dtype) {
  const span = 1n << BigInt(8 * ARRAY_TYPES[dtype].BYTES_PER_ELEMENT);
  return dtype.startsWith("u") ? [0n, span - 1n] : [-span / 2n, span / 2n - 1n];
}

export const isSame = (a, b) =>
  a === b ||
  (String(a.shape) === String(b.shape) && a.data.every((value, i) => Object.is(value, b.data[i])));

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
