// Checking inputs against the signature.

const product = (sizes) => sizes.reduce((a, b) => a * b, 1);
const show = (shape) => `[${shape.join(", ")}]`;

/** The inputs as a list, once they are known to fit the signature. */
function checked(given, { inputs, sizeRules }) {
  const tensors = inOrder(given, inputs).map((tensor, i) => checkedTensor(tensor, inputs[i]));
  const shapes = tensors.map((tensor) => tensor.shape);
  const size = (expression) => evaluate(expression, shapes);
  for (const rule of sizeRules) {
    const { text, left, relation, right, ports } = rule;
    if (RELATIONS[relation](size(left), size(right))) continue;
    const found = ports.map(
      (i) => `"${inputs[i].name}" is ${show(inputs[i].shape)} and got ${show(shapes[i])}`,
    );
    const message = `The input shapes break the rule ${text}: ${found.join("; ")}.`;
    throw new RangeError(message, { cause: { rule, sides: [size(left), size(right)] } });
  }
  return tensors;
}

function inOrder(given, inputs) {
  if (Array.isArray(given) && given.length === inputs.length) return given;
  const names = inputs.map((port) => port.name);
  const expected = `The inputs are: ${names.join(", ") || "none"}.`;
  if (Array.isArray(given)) {
    throw new TypeError(`Expected ${names.length} input(s) but got ${given.length}. ${expected}`);
  }
  if (typeof given !== "object" || given === null || ArrayBuffer.isView(given)) {
    throw new TypeError(`Pass a list of {data, shape}, or an object of them by name. ${expected}`);
  }
  const unknown = Object.keys(given).find((name) => !names.includes(name));
  if (unknown !== undefined) throw new TypeError(`There is no input "${unknown}". ${expected}`);
  const absent = names.find((name) => !Object.hasOwn(given, name));
  if (absent !== undefined) throw new TypeError(`Input "${absent}" is missing. ${expected}`);
  return names.map((name) => given[name]);
}

function checkedTensor(tensor, port) {
  const input = `Input "${port.name}"`;
  if (tensor?.data === undefined || !Array.isArray(tensor.shape)) {
    throw new TypeError(`${input} must be {data, shape}: a typed array and a list of sizes.`);
  }
  const { data, shape } = tensor;
  const wanted = ARRAY_TYPES[port.dtype].name;
  // By name, since an array may come from another frame.
  const found = data?.[Symbol.toStringTag] ?? data?.constructor?.name ?? String(data);
  if (found !== wanted && found.replace("Clamped", "") !== wanted) {
    throw new TypeError(`${input} is ${port.dtype}: its data must be ${wanted}, not ${found}.`);
  }
  const fits = (size, axis) =>
    typeof port.shape[axis] === "string"
      ? Number.isInteger(size) && size >= 0
      : size === port.shape[axis];
  if (shape.length !== port.shape.length || !shape.every(fits)) {
    throw new RangeError(`${input} must have shape ${show(port.shape)}, not ${show(shape)}.`);
  }
  const count = product(shape);
  if (data.length !== count) {
    throw new RangeError(
      `${input} has ${data.length} values, but shape ${show(shape)} needs ${count}.`,
    );
  }
  if (port.dtype === "bool" && data.some((value) => value > 1)) {
    throw new RangeError(`${input} is bool: its values must be 0 or 1.`);
  }
  return { data, shape: [...shape] };
}

const RELATIONS = { "==": (a, b) => a === b, ">=": (a, b) => a >= b, "<=": (a, b) => a <= b };
const ARITHMETIC = {
  add: (a, b) => a + b,
  sub: (a, b) => a - b,
  mul: (a, b) => a * b,
  floordiv: (a, b) => Math.floor(a / b),
  mod: (a, b) => a - b * Math.floor(a / b),
  max: Math.max,
  min: Math.min,
};

/** A size is a number, ["axis", input, axis] or [operator, size, size]. */
function evaluate(size, shapes) {
  if (typeof size === "number") return size;
  const [operator, left, right] = size;
  if (operator === "axis") return shapes[left][right];
  return ARITHMETIC[operator](evaluate(left, shapes), evaluate(right, shapes));
}
