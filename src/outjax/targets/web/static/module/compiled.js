// The "wasm" back end: model.wasm, which all the functions share.

// In scalar operations. A desktop does as many in a few milliseconds.
const MOST_WORK_IN_PAGE = 3e7;

let shared = null; // {engine, users}, for as long as a model uses it

async function openCompiled(entry, onProgress) {
  const own = (shared ??= { engine: loadEngine(onProgress), users: 0 });
  own.users += 1;
  const engine = await own.engine.catch((error) => {
    if (shared === own) shared = null;
    throw error;
  });

  const names = { run: `${entry.name}.run`, end: `${entry.name}.end` };
  const types = entry.outputs.map((port) => ARRAY_TYPES[port.dtype]);

  /** The engine's job for these inputs, and what makes outputs of its answer. */
  function prepare(tensors) {
    const given = tensors.map((tensor) => tensor.shape);
    const size = (expression) => evaluate(expression, given);
    const shapes = entry.shapes.map((shape) => shape.map(size));
    const job = {
      names,
      sizes: entry.sizes.map(size),
      inputs: tensors.map(
        ({ data }) => new Uint8Array(data.buffer, data.byteOffset, data.byteLength),
      ),
      lengths: shapes.map((shape, i) => product(shape) * types[i].BYTES_PER_ELEMENT),
      isLong: entry.work === null || size(entry.work) > MOST_WORK_IN_PAGE,
    };
    function finish({ code, outputs }) {
      if (code) throw new Error(MODEL.failures[code - 1]);
      return shapes.map((shape, i) => ({ data: new types[i](outputs[i]), shape }));
    }
    return [job, finish];
  }

  return {
    backend: "wasm",
    /** Null if the run has to wait, for a worker or an instance. */
    runAtOnce(tensors) {
      const [job, finish] = prepare(tensors);
      const answer = engine.runAtOnce(job);
      return answer && finish(answer);
    },
    async run(tensors, signal) {
      const [job, finish] = prepare(tensors);
      return finish(await engine.run(job, signal));
    },
    release() {
      if ((own.users -= 1)) return;
      engine.stop();
      shared = null;
    },
  };
}

function adler32(bytes) {
  let [low, high] = [1, 0];
  for (let i = 0; i < bytes.length; i += 1)
    high = (high + (low = (low + bytes[i]) % 65521)) % 65521;
  return high * 65536 + low;
}

async function loadEngine(onProgress) {
  const { wasm } = MODEL;
  const [bytes] = await download([wasm], onProgress);
  // The weights end the file. They are copied in apart, since engines compile no module over 1 GB.
  const code = bytes.subarray(0, wasm.codeBytes);
  if (bytes.length !== wasm.bytes || adler32(code) !== wasm.checksum) {
    throw new Error(`${wasm.url} is damaged, or is not of the same export as model.js.`);
  }
  const data = bytes.subarray(wasm.bytes - wasm.dataBytes);
  const parts = [await WebAssembly.compile(code), data, wasm.dataStart];

  let local = null;
  let worker = null;
  // Only a page's own thread must not wait.
  let hasWorkers = Boolean(globalThis.document);

  const isForWorker = (job) => job.isLong && hasWorkers;

  function stop() {
    worker?.terminate();
    worker = null;
  }

  async function run(job, signal) {
    if (isForWorker(job) && !worker) {
      // A content security policy may forbid workers.
      worker = await startWorker(parts).catch(() => null);
      hasWorkers = Boolean(worker);
    }
    if (!isForWorker(job)) return (local ??= await instantiate(...parts))(job);
    const buffers = job.inputs.map((input) => input.buffer);
    return ask(worker, job, buffers, signal).catch((error) => {
      if (signal?.aborted) stop();
      throw error;
    });
  }

  return { run, runAtOnce: (job) => (local && !isForWorker(job) ? local(job) : null), stop };
}

/** Makes the function that runs jobs. Workers get it as text, so it names nothing outside itself. */
async function instantiate(module, data, dataStart) {
  const math = {
    sin: Math.sin,
    cos: Math.cos,
    fmod: (x, y) => x % y,
    pow: (x, y) => (x === 1 || (x === -1 && Math.abs(y) === Infinity) ? 1 : x ** y),
  };
  const { exports } = await WebAssembly.instantiate(module, { math });
  const { memory } = exports;
  let bytes = new Uint8Array(memory.buffer);
  let table = new Uint32Array(memory.buffer);
  bytes.set(data, dataStart);
  const limit = bytes.length + 2 ** 31; // so that every index fits an i32

  function grow(end) {
    try {
      if (end > limit) throw new RangeError();
      memory.grow(Math.ceil((end - bytes.length) / 65536));
    } catch {
      const amount = `${Math.ceil(end / 1e6)} MB`;
      throw new RangeError(`These inputs need ${amount} of memory, which is more than there is.`);
    }
    [bytes, table] = [new Uint8Array(memory.buffer), new Uint32Array(memory.buffer)];
  }

  return ({ names, sizes, inputs, lengths }) => {
    let end = exports[names.end](...sizes);
    const addresses = inputs
      .map((input) => input.length)
      .concat(lengths)
      .map((length) => {
        const address = Math.ceil(end / 64) * 64;
        end = address + length;
        return address;
      });
    if (end > bytes.length) grow(end);
    table.set(addresses.concat(sizes));
    inputs.forEach((input, i) => bytes.set(input, addresses[i]));
    const code = exports[names.run]();
    const starts = addresses.slice(inputs.length);
    const outputs = starts.map((start, i) => bytes.slice(start, start + lengths[i]).buffer);
    return { code, outputs };
  };
}

/** A worker's program. Its first message is what to instantiate, and each later one is a job. */
function serve(instantiate) {
  let run = null;
  self.onmessage = async ({ data }) => {
    try {
      const result = run ? run(data) : void (run = await instantiate(...data));
      self.postMessage({ result }, result?.outputs ?? []);
    } catch (error) {
      self.postMessage({ error });
    }
  };
}

async function startWorker(parts) {
  // Not this file's own address, which may be another origin's, or a bundle's.
  const url = URL.createObjectURL(
    new Blob([`(${serve})(${instantiate})`], { type: "text/javascript" }),
  );
  let worker;
  try {
    worker = new Worker(url);
    await ask(worker, parts);
    return worker;
  } catch (error) {
    worker?.terminate();
    throw error;
  } finally {
    URL.revokeObjectURL(url);
  }
}

function ask(worker, message, transferred = [], signal = null) {
  let abort;
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    signal?.addEventListener("abort", (abort = () => reject(signal.reason)));
    worker.onmessage = ({ data }) => (data.error ? reject(data.error) : resolve(data.result));
    worker.onerror = () => reject(new Error("The worker failed."));
    worker.postMessage(message, transferred);
  }).finally(() => signal?.removeEventListener("abort", abort));
}
