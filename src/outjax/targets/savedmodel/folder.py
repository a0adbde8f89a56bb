"""A SavedModel on disk. Imports no JAX."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from outjax.files.description import LoadError
from outjax.targets.savedmodel.compat import tf

METADATA = Path("assets.extra", "outjax.json")  # TensorFlow leaves this folder to its users
_PLUMBING = {"Const", "Identity", "IdentityN", "NoOp", "PartitionedCall", "StatefulPartitionedCall"}


def pure_name(function: str) -> str:
    """Of the signature that takes and gives a function's internal state, for `outjax.load`."""
    return f"{function}_with_state"


def read_proto(folder: Path) -> Any:
    if not any((folder / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt")):
        versions = sorted(found.parent.name for found in folder.glob("*/saved_model.pb"))
        hint = f" Did you mean {folder / versions[-1]}?" if versions else ""
        raise LoadError(f"it is a folder with no saved_model.pb.{hint}")
    try:
        proto = tf.__internal__.saved_model.parse_saved_model(str(folder))
    except OSError:
        raise LoadError("its saved_model.pb is damaged") from None
    if not proto.meta_graphs:
        raise LoadError("its saved_model.pb holds no graph")
    return proto


def serving_graph(proto: Any) -> Any:
    graphs = proto.meta_graphs
    return next((g for g in graphs if list(g.meta_info_def.tags) == ["serve"]), graphs[0])


def count_operators(meta_graph: Any) -> Counter[str]:
    """The ops that the signatures run, without those of saving, restoring and gradients."""
    graph = meta_graph.graph_def
    nodes = {node.name: node for node in graph.node}
    functions = {function.signature.name: function for function in graph.library.function}
    signatures = meta_graph.signature_def.values()
    pending = [output.name for signature in signatures for output in signature.outputs.values()]
    reached: dict[str, Any] = {}
    while pending:
        name = pending.pop().lstrip("^").partition(":")[0]
        if name in nodes and name not in reached:
            reached[name] = nodes[name]
            pending += nodes[name].input
    running = [node for node in reached.values() if node.op not in ("Placeholder", "VarHandleOp")]
    for node in running:  # grows with the bodies of the functions that it calls
        for attr in node.attr.values():
            for called in (attr.func, *attr.list.func):
                running += functions.pop(called.name).node_def if called.name in functions else []
    return Counter(node.op for node in running if node.op not in _PLUMBING)


def restore(folder: Path) -> Any:
    """As `tf.saved_model.load`, which fails on an optimiser's slots that Keras 2 saved."""
    proto = read_proto(folder)
    graph = serving_graph(proto)
    tags, nodes = list(graph.meta_info_def.tags), graph.object_graph_def.nodes
    if not any(node.slot_variables for node in nodes):
        return tf.saved_model.load(str(folder), tags)
    for node in nodes:
        del node.slot_variables[:]
    with tempfile.TemporaryDirectory() as copy:
        Path(copy, "saved_model.pb").write_bytes(proto.SerializeToString())
        for name in ("variables", "assets"):
            Path(copy, name).symlink_to(folder.resolve() / name)
        options = tf.saved_model.LoadOptions(allow_partial_checkpoint=True)
        return tf.saved_model.load(copy, tags, options)
