// A JAX function for browsers and Node, written by outjax. Its types are in model.d.ts.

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

export const signatures = Object.fromEntries(
  MODEL.functions.map(({ name, inputs, outputs }) => [name, { inputs, outputs }]),
);
export const { inputs, outputs } = MODEL.functions[0];

export async function load({ backend = "auto", function: name, onProgress = () => {} } = {}) {
  if (!BACKENDS.includes(backend)) {
    throw new TypeError(`Unknown backend "${backend}": use ${BACKENDS.join(", ")}.`);
  }
  const entry = MODEL.functions.find((each) => name === undefined || each.name === name);
  if (!entry) {
    throw new TypeError(`Unknown function "${name}": use ${Object.keys(signatures).join(", ")}.`);
  }
  const missing = [...entry.inputs, ...entry.outputs].find((port) => !ARRAY_TYPES[port.dtype]);
  if (missing) throw new Error(`This JavaScript engine has no typed array for ${missing.dtype}.`);

  const onCpu = () => openCompiled(entry, onProgress);
  const onGpu = () => openWebgpu(entry, onProgress);
  if (backend === "webgpu") return wrap(entry, await onGpu());
  if (backend === "wasm" || !entry.suitsWebgpu) return wrap(entry, await onCpu());
  return wrap(entry, await onGpu().catch(onCpu), onCpu);
}

/** `initial` is the bytes of all the elements, or of the one that they all are. */
function initialValue({ port: { shape, dtype }, initial }) {
  const bytes = Uint8Array.from(atob(initial), (character) => character.charCodeAt(0));
  const stored = new ARRAY_TYPES[dtype](bytes.buffer);
  const size = shape.reduce((product, length) => product * length, 1);
  const data = stored.length === size ? stored : new ARRAY_TYPES[dtype](size).fill(stored[0]);
  return { data, shape };
}

/** The public model. A GPU may refuse a kernel only when it runs, and `fallBack` then serves. */
function wrap(entry, first, fallBack) {
  let session = first;
  let isReleased = false;
  let waiting = 0;

  async function attempt(tensors, signal) {
    signal?.throwIfAborted();
    try {
      return await session.run(tensors, signal);
    } catch (error) {
      if (!fallBack || session.backend === "wasm") throw error;
      session = await fallBack();
      await first.release();
      return session.run(tensors, signal);
    }
  }

  // `signal` is how the page stops a run that an edit has outdated.
  async function run(given = [], { signal } = {}) {
    const tensors = checked(given, entry);
    if (isReleased) throw new Error("The model was released. Load it again.");
    const results = !waiting && session.runAtOnce?.(tensors);
    if (results) return results;
    // Copies, so that the caller may reuse its arrays while the run waits for its turn.
    const copies = tensors.map(({ data, shape }, i) => ({
      data: new ARRAY_TYPES[entry.inputs[i].dtype](data),
      shape,
    }));
    waiting += 1;
    return inTurn(() => attempt(copies, signal)).finally(() => (waiting -= 1));
  }

  async function release() {
    if (isReleased) return;
    isReleased = true;
    await inTurn(() => session.release());
  }

  return {
    get backend() {
      return session.backend;
    },
    inputs: entry.inputs,
    outputs: entry.outputs,
    initialState: () => entry.state.map(initialValue),
    run,
    release,
  };
}

/** Makes a function that starts each job when the one before it has ended. */
function queue() {
  let last = Promise.resolve();
  return (job) => {
    const result = last.then(job);
    last = result.catch(() => {});
    return result;
  };
}

const inTurn = queue();

$compiled
$webgpu
$download
$inputs
