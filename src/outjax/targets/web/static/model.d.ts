// Types of model.js, written by outjax.

export type Backend = "webgpu" | "wasm";

/** An array's values in row-major order. A scalar has the shape `[]`; a bool is 0 or 1. */
export interface Tensor<Data = ArrayBufferView> {
  data: Data;
  shape: readonly number[];
}

export interface Port {
  readonly name: string;
  /** A free size is a string, such as "b" or "2*h". */
  readonly shape: readonly (number | string)[];
  readonly dtype: string;
  /** "key": a PRNG key's uint32 data. "complex": real and imaginary parts on the last axis. */
  readonly kind: "array" | "key" | "complex";
}

// Of the first function, which is usually the only one.
export type Inputs = $inputs;
export interface NamedInputs $named_inputs
export type Outputs = $outputs;

/** What each function takes and gives. */
export interface Functions {
$functions
}

export interface Model<Takes = Inputs | NamedInputs, Gives = Outputs> {
  /** Where the function runs. */
  readonly backend: Backend;
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  /** With state="ports": the last inputs of the first call. Each call's last outputs follow on. */
  initialState(): Tensor<any>[];
  /** Rejects with a TypeError or RangeError if the inputs do not fit the signature. */
  run(inputs: Takes): Promise<Gives>;
  /** Frees the model's memory. It cannot run afterwards. */
  release(): Promise<void>;
}

export interface LoadOptions {
  /** "auto", the default, is WebAssembly unless the work is heavy enough for WebGPU. */
  backend?: Backend | "auto";
  /** Called with byte counts while the model and the runtime download. */
  onProgress?: (progress: { loaded: number; total: number }) => void;
}

export function load(options?: LoadOptions): Promise<Model>;
export function load<Name extends keyof Functions>(
  options: LoadOptions & { function: Name },
): Promise<Model<Functions[Name]["takes"], Functions[Name]["gives"]>>;

/** The signatures, which are known before anything is downloaded, and the first function's. */
export const signatures: Readonly<
  Record<keyof Functions, { readonly inputs: readonly Port[]; readonly outputs: readonly Port[] }>
>;
export const inputs: readonly Port[];
export const outputs: readonly Port[];

/** The typed array that holds each dtype. */
export const ARRAY_TYPES: Readonly<Record<string, new (length: number) => ArrayBufferView>>;
