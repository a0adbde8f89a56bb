"""Where onnxruntime-web will run each node of a file: on WebGPU, or on the CPU."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import GraphProto, NodeProto, helper, shape_inference

# From opset 22 on, MaxPool, ConvTranspose, LSTM, Sin and others have no WebGPU kernel.
OPSET = 21

_WORDS = "float32", "int32", "uint32"
_KERNELS_BY_DTYPES = {
    ("float32",): """
        Abs AveragePool Ceil Conv ConvTranspose Cos Elu Erf Exp Floor GRU Gelu Gemm HardSigmoid
        HardSwish InstanceNormalization LSTM LayerNormalization LeakyRelu Log MatMul MaxPool Mish
        Neg Pow Reciprocal Relu Resize Sigmoid Sin Slice Softmax Softplus Sqrt Tanh TopK""",
    ("float32", "int32"): """
        ArgMax ArgMin CumSum Range ReduceL1 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum""",
    _WORDS: """
        Add Clip Concat Div Equal GatherND Identity Less LessOrEqual Max Min Mul Pad ScatterElements
        ScatterND Split Squeeze Sub Transpose Where""",
    (*_WORDS, "bool"): "Unsqueeze",
    (*_WORDS, "bool", "uint8"): "Cast Expand Gather Reshape",
    ("bool",): "And If Not",
}
# The dtypes that each operator's WebGPU kernel takes, at OPSET.
WEBGPU_KERNELS = {
    operator: dtypes for dtypes, names in _KERNELS_BY_DTYPES.items() for operator in names.split()
}
# The build with WebGPU has no kernel for these, not even on the CPU.
_ABSENT_DTYPES = {"float64", "int16", "uint16", "bfloat16"}
_CONTROL = "If", "Loop", "Scan"
_LARGEST_SHAPE_BYTES = 1024


@dataclass(frozen=True)
class Placement:
    on_webgpu: int  # a count of nodes
    without_kernel: Counter[str]  # such as "BitShift (uint32)"
    spared: Counter[str]  # operators that have a kernel, but would only add copies
    forced_to_cpu: list[str]  # nodes that the runtime must be told of
    absent_dtypes: list[str]  # if there are any, the file runs on WebAssembly only

    def notes(self) -> list[str]:
        def listing(counts: Counter[str]) -> str:
            return ", ".join(f"{count} {name}" for name, count in counts.most_common())

        if self.absent_dtypes:
            return [f"Every op runs on the CPU, because {self.obstacle}."]
        if not self.without_kernel:
            return ["Every op stays on WebGPU."]
        fallen = listing(self.without_kernel)
        notes = [f"{self.on_webgpu} ops stay on WebGPU. These fall to the CPU: {fallen}."]
        if self.spared:
            notes.append(f"Kept on the CPU with those, to spare copies: {listing(self.spared)}.")
        return notes

    @property
    def obstacle(self) -> str | None:
        names = " or ".join(self.absent_dtypes)
        return f"onnxruntime-web's WebGPU build has no {names}" if names else None


def place(path: Path) -> Placement:
    model = onnx.load(path, "protobuf")
    for tensor in model.graph.initializer:
        if len(tensor.raw_data) > _LARGEST_SHAPE_BYTES:
            tensor.ClearField("raw_data")  # inference would copy it twice
    dtypes: dict[str, str] = {}
    constants = {"", *(tensor.name for tensor in model.graph.initializer)}
    nodes = []
    for node in _walk(shape_inference.infer_shapes(model).graph, dtypes):
        # The runtime computes these when it loads the file.
        if constants.issuperset(node.input) and node.op_type not in _CONTROL:
            constants.update(node.output)
        elif node.op_type != "Shape":
            nodes.append(node)

    def dtypes_of(node: NodeProto) -> list[str]:
        return [dtypes.get(name, "?") for name in (*node.input, *node.output) if name]

    def data_dtype(node: NodeProto) -> str:
        """The one that picks the kernel: the first operand's, or the last for Where."""
        return dtypes_of(node)[-1 if node.op_type == "Where" else 0]

    def has_kernel(node: NodeProto) -> bool:
        kernels = WEBGPU_KERNELS.get(node.op_type, ())
        cast_is_served = node.op_type != "Cast" or dtypes_of(node)[1] in (*kernels, "int64")
        return data_dtype(node) in kernels and cast_is_served

    def label(node: NodeProto) -> str:
        return node.op_type + ("" if node.op_type in _CONTROL else f" ({data_dtype(node)})")

    on_integers = [x for x in nodes if all("int" in dtype for dtype in dtypes_of(x))]
    spared = [node for node in _beside_bit_ops(on_integers, constants) if has_kernel(node)]
    # Not every GPU has float16, and only conversions to and from it are left.
    on_halves = [node for node in nodes if "float16" in dtypes_of(node)]
    lacking = [node for node in nodes if not has_kernel(node) or "float16" in dtypes_of(node)]
    return Placement(
        on_webgpu=len(nodes) - len(lacking) - len(spared),
        without_kernel=Counter(map(label, lacking)),
        spared=Counter(node.op_type for node in spared),
        forced_to_cpu=[node.name for node in (*spared, *on_halves)],
        absent_dtypes=sorted(_ABSENT_DTYPES.intersection(dtypes.values())),
    )


def _walk(graph: GraphProto, dtypes: dict[str, str]) -> Iterator[NodeProto]:
    """Every node, in loops and branches too. Enters each value's dtype on the way."""
    values = (*graph.input, *graph.value_info, *graph.output)
    codes = {value.name: value.type.tensor_type.elem_type for value in values}
    codes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    dtypes |= {x: helper.tensor_dtype_to_np_dtype(code).name for x, code in codes.items() if code}
    for node in graph.node:
        yield node
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            yield from _walk(body, dtypes)


def _beside_bit_ops(nodes: list[NodeProto], constants: set[str]) -> list[NodeProto]:
    """Those of the nodes that are joined through each other to a bit op.

    Random numbers alternate additions, which WebGPU has, with shifts and xors, which it lacks.
    Each step would wait for a copy that costs far more than the addition.
    """
    touching = defaultdict(list)
    for index, node in enumerate(nodes):
        for name in {*node.input, *node.output} - constants:
            touching[name].append(index)
    pending = [index for index, node in enumerate(nodes) if node.op_type.startswith("Bit")]
    reached = set(pending)
    while pending:
        node = nodes[pending.pop()]
        found = {i for name in (*node.input, *node.output) for i in touching.pop(name, ())}
        pending += found - reached
        reached |= found
    return [nodes[index] for index in sorted(reached)]
