"""Takes the process's own counters out of a SavedModel, so that equal models have equal bytes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from outjax.targets.savedmodel.folder import read_proto

_DIGITS = "0123456789"


def make_reproducible(folder: Path) -> None:
    proto = read_proto(folder)
    [meta_graph] = proto.meta_graphs
    graph, library = meta_graph.graph_def, meta_graph.graph_def.library
    functions = _renumbered(function.signature.name for function in library.function)
    rules = _renumbered(rule.registered_op_type for rule in library.registered_gradients)
    for function in library.function:
        function.signature.name = functions[function.signature.name]
        for argument in function.arg_attr.values():
            # A captured variable is named after the number of its handle.
            if "_user_specified_name" in argument.attr:
                name = argument.attr["_user_specified_name"]
                name.s = b"captured" if name.s.isdigit() else name.s
    for rule in library.registered_gradients:
        rule.gradient_func = functions[rule.gradient_func]
        rule.registered_op_type = rules[rule.registered_op_type]
    for node in (*graph.node, *(node for body in library.function for node in body.node_def)):
        for key, attr in node.attr.items():
            if key == "_gradient_op_type":
                attr.s = rules[attr.s.decode()].encode()
            elif attr.HasField("func"):
                attr.func.name = functions[attr.func.name]
    _rename_in_objects(meta_graph.object_graph_def, functions)
    library.function.sort(key=lambda function: function.signature.name)
    library.registered_gradients.sort(key=lambda rule: rule.registered_op_type)
    (folder / "saved_model.pb").write_bytes(proto.SerializeToString(deterministic=True))
    (folder / "fingerprint.pb").unlink(missing_ok=True)  # optional, and holds a random identifier


def _renumbered(names: Iterable[str]) -> dict[str, str]:
    """Names that end in a running number, with numbers from 0 in the same order."""
    ordered = sorted(names, key=lambda name: int(name[len(name.rstrip(_DIGITS)) :] or 0))
    return {name: f"{name.rstrip(_DIGITS)}{rank}" for rank, name in enumerate(ordered)}


def _rename_in_objects(objects: Any, functions: dict[str, str]) -> None:
    renamed = type(objects)()
    for name, function in objects.concrete_functions.items():
        renamed.concrete_functions[functions[name]].CopyFrom(function)
    objects.ClearField("concrete_functions")
    objects.MergeFrom(renamed)
    for node in objects.nodes:
        if node.HasField("function"):
            names = node.function.concrete_functions
            names[:] = [functions[name] for name in names]
        elif node.HasField("bare_concrete_function"):
            bare = node.bare_concrete_function
            bare.concrete_function_name = functions[bare.concrete_function_name]
        elif node.HasField("captured_tensor"):
            captured = node.captured_tensor
            captured.concrete_function = functions[captured.concrete_function]
