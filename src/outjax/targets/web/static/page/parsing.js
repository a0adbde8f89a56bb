// Reading a tensor from what people type and paste: lists, spreadsheet cells, and printed arrays.

import { ARRAY_TYPES } from "../model.js";
import { describeShape } from "./shapes.js";
import { integerLimits, isFloat, product } from "./tensors.js";

const WORDS = { nan: NaN, inf: Infinity, infinity: Infinity, "∞": Infinity };
const DECIMAL = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/;
const LONGEST_QUOTED = 20;

const quote = (token) =>
  `"${token.length > LONGEST_QUOTED ? `${token.slice(0, LONGEST_QUOTED - 1)}…` : token}"`;

function refuse(token, reason) {
  throw new Error(`${quote(token)} ${reason}.`);
}

function parseFloating(token, text, dtype) {
  const word = text.replace(/^[-+]/, "");
  if (Object.hasOwn(WORDS, word)) return text.startsWith("-") ? -WORDS[word] : WORDS[word];
  if (!DECIMAL.test(text)) refuse(token, "is not a number");
  const [value] = ARRAY_TYPES[dtype].of(Number(text));
  return Number.isFinite(value) ? value : refuse(token, `is too large for ${dtype}`);
}

function parseWhole(token, text, [low, high]) {
  if (/^[-+]?[1-9]\d{0,2}\.\d{3}$/.test(text))
    refuse(token, "has a point: leave it out of a whole number");
  const digits = text.match(/^([-+]?\d+)(\.0*)?$/)?.[1];
  const isExact = DECIMAL.test(text) && text.includes("e") && Number.isSafeInteger(Number(text));
  if (digits === undefined && !isExact) refuse(token, "is not a whole number");
  const value = BigInt(digits ?? Number(text));
  return value < low || value > high ? refuse(token, `is outside ${low} to ${high}`) : value;
}

function parseValue(token, dtype) {
  const text = token.toLowerCase();
  if (/^(\.\.\.|…)$/.test(text)) refuse(token, "stands for values left out. Print with .tolist()");
  if (isFloat(dtype)) return parseFloating(token, text, dtype);
  if (dtype === "bool") {
    if (!["true", "1", "false", "0"].includes(text)) refuse(token, "is not true or false");
    return Number(text === "true" || text === "1");
  }
  const value = parseWhole(token, text, integerLimits(dtype));
  return dtype.endsWith("64") ? value : Number(value);
}

/** Without what JAX, NumPy and PyTorch print round the values. */
function unwrapped(text) {
  return text
    .replaceAll("−", "-")
    .replace(/(?<=\d)[\u00a0\u2009\u202f'’](?=\d{3}(?!\d))/g, "")
    .replace(/^\s*Array\([^)]*\), dtype=key<\w+>\) overlaying:/, "")
    .replace(/,\s*(dtype|weak_type|shape|device|requires_grad)=(\([^)]*\)|[^,()]+)/g, "")
    .replace(/(?<![\w.])(\w+\.)*(\w*array|tensor|(b?float|u?int|complex)\d+)\(([^()]*)\)/gi, "$4");
}

const GROUPED = /^[-+]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d+)?$/;
const WITH_DECIMAL_COMMA = /^[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+(e[-+]?\d+)?$/i;
const GROUPED_BY_SPACES = /^[-+]?[1-9]\d{0,2}( \d{3})+([.,]\d+)?$/;

/**
 * Spreadsheet cells, each one number, with their commas read the one way that fits them all.
 * Null if they are not such cells, so that commas and spaces separate values.
 */
function readCells(rows, dtype) {
  const cells = rows.flat();
  const spaced = cells.filter((cell) => /\s/.test(cell));
  if (spaced.length && spaced.every((cell) => GROUPED_BY_SPACES.test(cell))) {
    refuse(spaced[0], "may be one number or several. Drop the space, or add a comma");
  }
  const marked = cells.filter((cell) => cell.includes(","));
  const mayBeNumber = (cell) => GROUPED.test(cell) || WITH_DECIMAL_COMMA.test(cell);
  if (spaced.length || !marked.length || !marked.every(mayBeNumber)) return null;

  const hasPoints = cells.some((cell) => cell.includes(".") && !cell.includes(","));
  const isGrouped = marked.every((cell) => GROUPED.test(cell));
  const isDecimal = !hasPoints && marked.every((cell) => WITH_DECIMAL_COMMA.test(cell));
  const each = (change) => rows.map((row) => row.map(change));
  if (isGrouped && !(isDecimal && isFloat(dtype))) {
    return { rows: each((cell) => cell.replaceAll(",", "")), remark: "Commas group thousands." };
  }
  if (isDecimal && !isGrouped && isFloat(dtype)) {
    const withPoint = (cell) => cell.replaceAll(".", "").replace(",", ".");
    return { rows: each(withPoint), remark: "Commas are decimal marks." };
  }
  const unclear = marked.find((cell) => !GROUPED.test(cell));
  if (unclear)
    refuse(unclear, "has a comma inside. Write 1.5 for a fraction, or 1, 5 for two values");
  return refuse(marked[0], "has a comma that may mark thousands or decimals. Write 1000 or 1.0");
}

function words(text) {
  // A group of digits that starts with a zero is no value of its own.
  const split = text.match(/(?<![\d.])\d{1,3}[, ]0\d\d(?!\d)/);
  if (split) refuse(split[0], "has a comma or space inside a number. Leave it out");
  return text.match(/[[\]()]|[^\s,;[\]()]+/g) ?? [];
}

/** Text without brackets. Its lines are the rows of a matrix, or just more of a vector. */
function readPlain(pasted, port) {
  // Where CSV quotes its cells, the commas between them are as good as tabs.
  const text = pasted.includes('"')
    ? pasted.replace(/"([^"]*)"|,/g, (_, cell = "\t") => cell)
    : pasted;
  const isMatrix = port.shape.filter((size) => size !== 1).length > 1;
  const lines = text.split(/\r\n?|\n/).filter((line) => /[^\s,;]/.test(line));
  const cells = lines.map((line) =>
    line
      .split(/[\t;]/)
      .map((cell) => cell.trim())
      .filter(Boolean),
  );
  // On one line, a semicolon ends a row, as in MATLAB. Commas alone are those of a list or of CSV.
  const isMatlab = isMatrix && lines.length === 1 && !text.includes("\t");
  const isOneValue = port.shape.every((size) => size === 1);
  const hasCells = cells.some((row) => row.length > 1) || (!isMatrix && lines.length > 1);
  const read = !isMatlab && (hasCells || isOneValue) && readCells(cells, port.dtype);
  const rows = read ? read.rows : (isMatlab ? cells[0] : lines).map(words);
  return { lists: isMatrix && rows.length > 1 ? rows : rows.flat(), remark: read?.remark };
}

function readBracketed(text) {
  const debit = text.match(/\([\d.]+\)/);
  if (debit) refuse(debit[0], "is in brackets. If it is negative, write a minus sign");
  const open = [[]];
  for (const word of words(text)) {
    if ("[(".includes(word)) open.push([]);
    else if (!"])".includes(word)) open.at(-1).push(word);
    else if (open.length > 1) open.at(-2).push(open.pop());
    else throw new Error("A closing bracket has no opening one.");
  }
  if (open.length > 1) throw new Error("A bracket is not closed.");
  return { lists: open[0].length === 1 ? open[0][0] : open[0] };
}

function shapeOf(lists) {
  if (!Array.isArray(lists)) return [];
  const shapes = lists.map(shapeOf);
  const odd = shapes.findIndex((shape) => String(shape) !== String(shapes[0]));
  if (odd < 0) return [lists.length, ...(shapes[0] ?? [])];
  const [first, other] = [0, odd].map((row) => describeShape(shapes[row]));
  throw new Error(
    `The rows differ in length: row 1 has ${first}, and row ${odd + 1} has ${other}.`,
  );
}

/** The port's shape for values that came in this one. Axes of length 1 may be left out or added. */
function fitted(found, port) {
  const count = product(found);
  if (port.shape.every(Number.isInteger) && found.length === 1 && count === product(port.shape)) {
    return port.shape;
  }
  const fits = (shape) =>
    shape.length === port.shape.length &&
    port.shape.every((size, axis) => typeof size === "string" || size === shape[axis]);
  const padded = [...Array(Math.max(0, port.shape.length - found.length)).fill(1), ...found];
  const long = found.filter((size) => size !== 1);
  const spread = port.shape.map((size) => (size === 1 ? 1 : (long.shift() ?? 1)));
  const shape = [padded, spread].find((each) => fits(each) && product(each) === count);
  if (shape) return shape;
  const wanted =
    port.shape.length === 1 && !Number.isInteger(port.shape[0])
      ? "one list"
      : describeShape(port.shape);
  throw new Error(`This needs ${wanted}, not ${describeShape(found)}.`);
}

const COMPLEX =
  /\(?(?:([-+]?[\d.]+(?:e[-+]?\d+)?)\s*(?=[-+]))?([-+]?[\d.]+(?:e[-+]?\d+)?)\s*j\)?/gi;

/** The tensor, and any remark on how the text was read. */
export function parseTensor(pasted, port) {
  let text = unwrapped(pasted);
  if (port.kind === "complex")
    text = text.replace(COMPLEX, (_, real = 0, part) => `[${real}, ${part}]`);
  // A column may have been pasted between the brackets that the field held.
  if (port.shape.length === 1) text = text.replace(/^\s*\[([^ [\]()]*\n[^ [\]()]*)\]\s*$/, "$1");
  const { lists, remark } = /[[\]()]/.test(text) ? readBracketed(text) : readPlain(text, port);
  const values = lists.flat(Infinity).map((token) => parseValue(token, port.dtype));
  if (!values.length && !port.shape.includes(0)) throw new Error("Enter a value.");
  const shape = values.length
    ? fitted(shapeOf(lists), port)
    : port.shape.map((n) => Number(n) || 0);
  const tensor = { data: ARRAY_TYPES[port.dtype].from(values), shape };
  return { tensor, remark: remark && `${describeShape(shape)}. ${remark}` };
}

/** One number is a seed, as `jax.random.key` takes it where integers have `seedBits`. */
export function parseKey(text, port, seedBits) {
  const token = unwrapped(text).trim();
  if (!/^[^\s,;[\]()]+$/.test(token) || product(port.shape) !== 2) return parseTensor(text, port);
  const seed = BigInt.asUintN(seedBits, parseWhole(token, token, integerLimits("int64")));
  const data = Uint32Array.of(Number(seed >> 32n), Number(BigInt.asUintN(32, seed)));
  return { tensor: { data, shape: port.shape } };
}
