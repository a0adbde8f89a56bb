// A JAX function for the browser, written by outjax. Its types are in model.d.ts.

const MODEL = $model;

const BACKENDS = ["auto", "webgpu", "wasm"];

/** The typed array that holds each dtype. */
export const ARRAY_TYPES = Object.freeze({
  bool: Uint8Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  float16: globalThis.Float16Array,
  float32: Float32Array,
  float64: Float64Array,
});

export const inputs = MODEL.inputs;
export const outputs = MODEL.outputs;

export async function load({ backend = "auto", onProgress = () => {} } = {}) {
  if (!BACKENDS.includes(backend)) {
    throw new TypeError(`Unknown backend "${backend}": use ${BACKENDS.join(", ")}.`);
  }
  const missing = [...inputs, ...outputs].find((port) => !ARRAY_TYPES[port.dtype]);
  if (missing) throw new Error(`This browser has no typed array for ${missing.dtype}.`);
  const obstacle = backend === "wasm" ? null : await webgpuObstacle();
  if (obstacle && backend === "webgpu") {
    throw new Error(`WebGPU cannot be used: ${obstacle}. The "wasm" backend works everywhere.`);
  }

  const open = (name) => openSession(name, onProgress);
  if (backend === "wasm" || obstacle) return wrap(await open("wasm"));
  if (backend === "webgpu") return wrap(await open("webgpu"));
  const fallBack = () => open("wasm");
  return wrap(await open("webgpu").catch(fallBack), fallBack);
}

async function webgpuObstacle() {
  if (MODEL.webgpuObstacle) return MODEL.webgpuObstacle;
  if (!globalThis.isSecureContext) return "the page is served neither by HTTPS nor from localhost";
  const adapter = await navigator.gpu?.requestAdapter().catch(() => null);
  return adapter ? null : "this browser offers no GPU";
}

async function openSession(backend, onProgress) {
  const { ort, file } = await download(onProgress);
  const options = {
    executionProviders: [{ name: backend, forceCpuNodeNames: MODEL.cpuNodes }],
    logSeverityLevel: 3,
  };
  if (backend === "webgpu" && MODEL.cpuNodes.length) {
    // A fused node has a new name, and so would leave its neighbours for the GPU.
    options.extra = { optimization: { disable_specified_optimizers: "MatMulAddFusion" } };
  }
  const session = await inTurn(() => ort.InferenceSession.create(file, options));

  async function run(tensors) {
    const feeds = tensors.map(({ data, shape }, i) => [
      inputs[i].name,
      new ort.Tensor(inputs[i].dtype, data, shape),
    ]);
    const results = await inTurn(() => session.run(Object.fromEntries(feeds)));
    return outputs.map(({ name }) => ({ data: results[name].data, shape: [...results[name].dims] }));
  }
  return { backend, run, release: () => inTurn(() => session.release()) };
}

/** The public model. A GPU may refuse a kernel only when it runs, and `fallBack` then serves. */
function wrap(first, fallBack) {
  let session = first;
  let replacement;

  async function replace() {
    session = await fallBack();
    await first.release();
  }

  async function run(given = []) {
    const tensors = checked(given);
    const used = session;
    if (!used) throw new Error("The model was released. Load it again.");
    try {
      return await used.run(tensors);
    } catch (error) {
      if (!fallBack || used.backend === "wasm") throw error;
      await (replacement ??= replace());
      return session.run(tensors);
    }
  }

  async function release() {
    const used = session;
    session = null;
    await used?.release();
  }

  return {
    get backend() {
      return (session ?? first).backend;
    },
    inputs,
    outputs,
    run,
    release,
  };
}

// The runtime cannot be entered again while it waits for the GPU.
let queue = Promise.resolve();

function inTurn(job) {
  const result = queue.then(job);
  queue = result.catch(() => {});
  return result;
}

let runtimeIsLoaded = false;

async function download(onProgress) {
  const files = runtimeIsLoaded ? [MODEL.file] : [MODEL.file, MODEL.binary];
  const total = files.reduce((sum, file) => sum + file.bytes, 0);
  let loaded = 0;
  const advance = (bytes) => onProgress({ loaded: Math.min((loaded += bytes), total), total });
  const [ort, file, binary] = await Promise.all([
    import(new URL(MODEL.script, import.meta.url).href),
    ...files.map(({ url }) => fetchBytes(new URL(url, import.meta.url), advance)),
  ]);
  if (binary) ort.env.wasm.wasmBinary = binary;
  runtimeIsLoaded = true;
  return { ort, file };
}

async function fetchBytes(url, advance) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`Cannot download ${url}: HTTP status ${response.status}.`);
  const counter = new TransformStream({
    transform(chunk, next) {
      advance(chunk.length);
      next.enqueue(chunk);
    },
  });
  return new Uint8Array(await new Response(response.body.pipeThrough(counter)).arrayBuffer());
}

const show = (shape) => `[${shape.join(", ")}]`;

/** The inputs as a list, once they are known to fit the signature. */
function checked(given) {
  const tensors = inOrder(given).map((tensor, i) => checkedTensor(tensor, inputs[i]));
  const shapes = tensors.map((tensor) => tensor.shape);
  const size = (expression) => evaluate(expression, shapes);
  for (const { text, left, relation, right, ports } of MODEL.sizeRules) {
    if (RELATIONS[relation](size(left), size(right))) continue;
    const found = ports.map(
      (i) => `"${inputs[i].name}" is ${show(inputs[i].shape)} and got ${show(shapes[i])}`,
    );
    throw new RangeError(`The input shapes break the rule ${text}: ${found.join("; ")}.`);
  }
  return tensors;
}

function inOrder(given) {
  const names = inputs.map((port) => port.name);
  const expected = `The inputs are: ${names.join(", ") || "none"}.`;
  if (Array.isArray(given)) {
    if (given.length === names.length) return given;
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
  const found = Object.prototype.toString.call(data).slice("[object ".length, -1);
  if (found.replace("Clamped", "") !== wanted) {
    throw new TypeError(`${input} is ${port.dtype}: its data must be ${wanted}, not ${found}.`);
  }
  const fits = (size, axis) =>
    typeof port.shape[axis] === "string"
      ? Number.isInteger(size) && size >= 0
      : size === port.shape[axis];
  if (shape.length !== port.shape.length || !shape.every(fits)) {
    throw new RangeError(`${input} must have shape ${show(port.shape)}, not ${show(shape)}.`);
  }
  const count = shape.reduce((a, b) => a * b, 1);
  if (data.length !== count) {
    throw new RangeError(
      `${input} has ${data.length} values, but shape ${show(shape)} needs ${count}.`,
    );
  }
  if (port.dtype === "bool" && data.some((value) => value > 1)) {
    throw new RangeError(`${input} is bool: its values must be 0 or 1.`);
  }
  // Copies, so that the caller may reuse its arrays while the run waits for its turn.
  return { data: new ARRAY_TYPES[port.dtype](data), shape: [...shape] };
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
