// The "webgpu" back end: the function's ONNX file in onnxruntime-web.

async function webgpuObstacle(entry) {
  if (entry.webgpuObstacle) return entry.webgpuObstacle;
  if (globalThis.isSecureContext === false) {
    return "the page is served neither by HTTPS nor from localhost";
  }
  const adapter = await globalThis.navigator?.gpu?.requestAdapter().catch(() => null);
  return adapter ? null : "this browser offers no GPU";
}

// The runtime cannot be entered again while it waits for the GPU.
const inRuntime = queue();
let runtime = null;
let failedImports = 0;

async function importRuntime() {
  const url = new URL(MODEL.runtime.script, import.meta.url);
  // A browser remembers a failed import by its address.
  if (failedImports) url.search = `attempt=${failedImports + 1}`;
  try {
    const ort = await import(url.href);
    // Its threads cannot start from another origin's script.
    if (url.origin !== globalThis.location?.origin) ort.env.wasm.numThreads = 1;
    return ort;
  } catch (cause) {
    failedImports += 1;
    throw new Error(`Cannot download ${url}.`, { cause });
  }
}

async function openWebgpu(entry, onProgress) {
  const obstacle = await webgpuObstacle(entry);
  if (obstacle) {
    throw new Error(`WebGPU cannot be used: ${obstacle}. The "wasm" backend works everywhere.`);
  }
  const [ort, [file, binary]] = await Promise.all([
    runtime ?? importRuntime(),
    download(runtime ? [entry.onnx] : [entry.onnx, MODEL.runtime.binary], onProgress),
  ]);
  if (binary) ort.env.wasm.wasmBinary = binary;
  runtime = ort;

  const options = {
    executionProviders: [{ name: "webgpu", forceCpuNodeNames: entry.cpuNodes }],
    logSeverityLevel: 3,
  };
  if (entry.cpuNodes.length) {
    // A fused node has a new name, and so would leave its neighbours for the GPU.
    options.extra = { optimization: { disable_specified_optimizers: "MatMulAddFusion" } };
  }
  const session = await inRuntime(() => ort.InferenceSession.create(file, options));

  async function run(tensors) {
    const feeds = entry.inputs.map(({ name, dtype }, i) => [
      name,
      new ort.Tensor(dtype, tensors[i].data, tensors[i].shape),
    ]);
    const results = await inRuntime(() => session.run(Object.fromEntries(feeds)));
    return entry.outputs.map(({ name }) => ({
      data: results[name].data,
      shape: [...results[name].dims],
    }));
  }
  return { backend: "webgpu", run, release: () => inRuntime(() => session.release()) };
}
