"""Where onnxruntime-web will run each node of a file: on WebGPU, or on the CPU."""

import math
import string
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import GraphProto, NodeProto, TensorShapeProto, helper, shape_inference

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
_LONGEST_SHAPE = 128  # longer constants are weights, which shape inference does not read
_LARGEST_IN_SMALL_LOOP = 4096
# As many as fit the 8,192 characters of forceCpuNodeNames, one to a line.
_SHORT_NAMES = [a + b for a in string.ascii_letters for b in string.ascii_letters][: 8192 // 3]


@dataclass(frozen=True)
class Placement:
    on_webgpu: int  # a count of nodes
    without_kernel: Counter[str]  # such as "BitShift (uint32)"
    spared: Counter[str]  # operators that have a kernel, but would only add copies
    forced_to_cpu: list[str]  # nodes that the runtime must be told of
    absent_dtypes: list[str]  # if there are any, the runtime cannot load the file

    def notes(self) -> list[str]:
        def listing(counts: Counter[str]) -> str:
            return ", ".join(f"{count} {name}" for name, count in counts.most_common())

        if self.absent_dtypes:
            return [f"WebGPU cannot be used, because {self.obstacle}."]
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


class _Values:
    """What is known of the values in a graph and its subgraphs."""

    def __init__(self) -> None:
        self.dtypes: dict[str, str] = {}
        self.large: set[str] = set()  # or of a free size

    def walk(self, graph: GraphProto) -> Iterator[NodeProto]:
        """Every node, in loops and branches too. Enters the values on the way."""
        for tensor in graph.initializer:
            self._enter(tensor.name, tensor.data_type, math.prod(tensor.dims))
        for value in (*graph.input, *graph.value_info, *graph.output):
            type = value.type.tensor_type
            self._enter(value.name, type.elem_type, math.prod(map(_length, type.shape.dim)))
        for node in graph.node:
            yield node
            yield from self.inside(node)

    def inside(self, node: NodeProto) -> Iterator[NodeProto]:
        for body in _bodies(node):
            yield from self.walk(body)

    def _enter(self, name: str, element_type: int, size: float) -> None:
        if element_type:
            self.dtypes[name] = helper.tensor_dtype_to_np_dtype(element_type).name
        if size > _LARGEST_IN_SMALL_LOOP:
            self.large.add(name)

    def dtypes_of(self, node: NodeProto) -> list[str]:
        return [self.dtypes.get(name, "?") for name in (*node.input, *node.output) if name]

    def data_dtype(self, node: NodeProto) -> str:
        """The one that picks the kernel."""
        return self.dtypes_of(node)[-1 if node.op_type == "Where" else 0]

    def has_kernel(self, node: NodeProto) -> bool:
        kernels, dtypes = WEBGPU_KERNELS.get(node.op_type, ()), self.dtypes_of(node)
        is_served = node.op_type != "Cast" or dtypes[1] in (*kernels, "int64")
        return is_served and self.data_dtype(node) in kernels

    def label(self, node: NodeProto) -> str:
        dtype = "float16" if "float16" in self.dtypes_of(node) else self.data_dtype(node)
        return node.op_type if node.op_type in _CONTROL else f"{node.op_type} ({dtype})"


def _length(axis: TensorShapeProto.Dimension) -> float:
    # Inference names the lengths that it cannot follow "unk__N"; a later value has the real one.
    is_free = axis.dim_param and not axis.dim_param.startswith("unk__")
    return math.inf if is_free else axis.dim_value or 1


def place(path: Path) -> Placement:
    model = onnx.load(path, "protobuf")
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) > _LONGEST_SHAPE:
            tensor.ClearField("raw_data")  # inference would copy it twice
    values, nodes = _Values(), []
    constants = {"", *(tensor.name for tensor in model.graph.initializer)}
    for node in values.walk(shape_inference.infer_shapes(model).graph):
        # The runtime computes these when it loads the file.
        if constants.issuperset(node.input) and node.op_type not in _CONTROL:
            constants.update(node.output)
        elif node.op_type != "Shape":
            nodes.append(node)

    on_integers = [x for x in nodes if all("int" in dtype for dtype in values.dtypes_of(x))]
    wasteful = {x.name for x in _beside_bit_ops(on_integers, constants)}
    wasteful |= {x.name for x in _in_small_loops(nodes, values)}
    # Not every GPU has float16, and only conversions to and from it are left.
    halves = {node.name for node in nodes if "float16" in values.dtypes_of(node)}
    lacking = [node for node in nodes if node.name in halves or not values.has_kernel(node)]
    wasteful -= {node.name for node in lacking}
    return Placement(
        on_webgpu=len(nodes) - len(lacking) - sum(node.name in wasteful for node in nodes),
        without_kernel=Counter(map(values.label, lacking)),
        spared=Counter(node.op_type for node in nodes if node.name in wasteful),
        forced_to_cpu=[*sorted(halves), *sorted(wasteful)],
        absent_dtypes=sorted(_ABSENT_DTYPES.intersection(values.dtypes.values())),
    )


def shorten_names(path: Path, names: Sequence[str]) -> list[str]:
    """Rename these nodes so that their list fits the runtime's option, and give that list.

    Graphs may share names. Should one graph have too many, the last stay where they were.
    """
    if not names:
        return []
    model, rank, longest = onnx.load(path, "protobuf"), {x: n for n, x in enumerate(names)}, 0
    graphs = [model.graph]
    while graphs:
        nodes = graphs.pop().node
        graphs += [body for node in nodes for body in _bodies(node)]
        chosen = sorted((x for x in nodes if x.name in rank), key=lambda node: rank[node.name])
        for node, name in zip(chosen, _SHORT_NAMES):
            node.name = name
        longest = max(longest, len(chosen))
    path.write_bytes(model.SerializeToString(deterministic=True))
    return _SHORT_NAMES[:longest]


def _bodies(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _in_small_loops(nodes: list[NodeProto], values: _Values) -> Iterator[NodeProto]:
    """Loops run on the CPU, and a step on small arrays is done sooner than its state is copied."""
    for loop in (node for node in nodes if node.op_type in ("Loop", "Scan")):
        body = list(values.inside(loop))
        # A gather reads only a little of its operand.
        read = [name for node in body if node.op_type != "Gather" for name in node.input]
        if values.large.isdisjoint([*read, *(name for node in body for name in node.output)]):
            yield from body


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
