"""Ensembles of decision trees. Every sample descends every tree at once, a level at a time."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.errors import Refusal
from outjax.loading.values import to_jax
from outjax.targets.onnx.loader.table import add_ml
from outjax.targets.onnx.loader.tabular import Ints, labels_of, rows, transformed

_TESTS = {
    "BRANCH_LEQ": jnp.less_equal,
    "BRANCH_LT": jnp.less,
    "BRANCH_GTE": jnp.greater_equal,
    "BRANCH_GT": jnp.greater,
    "BRANCH_EQ": jnp.equal,
    "BRANCH_NEQ": jnp.not_equal,
}


class _Forest:
    """The nodes of all trees in one list, in which a leaf leads to itself."""

    def __init__(self, attributes: dict[str, Any], prefix: str) -> None:
        self._fields = {name.removesuffix("_as_tensor"): x for name, x in attributes.items()}
        self._prefix, self._modes = prefix, np.array(self._fields["nodes_modes"])
        trees = self._fields["nodes_treeids"]
        self._index = {node: n for n, node in enumerate(zip(trees, self._fields["nodes_nodeids"]))}
        self._roots = np.unique(trees, return_index=True)[1]

        def children(side: str) -> list[int]:
            nodes = zip(self._modes, trees, self._fields[f"nodes_{side}nodeids"], strict=True)
            return [
                n if mode == "LEAF" else self._index[*to] for n, (mode, *to) in enumerate(nodes)
            ]

        self._children = np.array([children("false"), children("true")], np.int32).T

    def votes(self, name: str) -> np.ndarray:
        return np.asarray(self._fields[f"{self._prefix}_{name}"])

    @property
    def base(self) -> np.ndarray:
        return np.asarray(self._fields.get("base_values", [0]), np.float32)

    def _depth(self) -> int:
        level = self._roots
        for depth in range(len(self._modes)):
            if not len(level := level[self._modes[level] != "LEAF"]):
                return depth
            level = np.unique(self._children[level])
        raise ValueError("its nodes form a cycle")

    def scores(self, x: Array, count: int) -> Array:
        """By sample, tree and target."""
        features = jnp.asarray(self._fields["nodes_featureids"], jnp.int32)
        thresholds = to_jax(
            _as_precise_as(x, np.asarray(self._fields["nodes_values"]), self._modes)
        )
        missing = np.asarray(self._fields.get("nodes_missing_value_tracks_true", [0]), bool)

        def descend(_: Array, nodes: Array) -> Array:
            seen = jnp.take_along_axis(x, features[nodes], 1, mode="clip")
            holds = jnp.isnan(seen) & jnp.asarray(missing)[nodes] if missing.any() else False
            for mode in sorted(set(self._modes) - {"LEAF"}):
                passes = _TESTS[mode](seen, thresholds[nodes])
                holds |= passes & jnp.asarray(self._modes == mode)[nodes]
            return jnp.asarray(self._children)[nodes, jnp.int32(holds)]

        start = jnp.broadcast_to(np.int32(self._roots), (x.shape[0], len(self._roots)))
        leaves = lax.fori_loop(0, depth, descend, start) if (depth := self._depth()) else start
        table = np.zeros((len(self._modes), count), np.float32)
        voters = [self._index[at] for at in zip(self.votes("treeids"), self.votes("nodeids"))]
        np.add.at(table, (np.array(voters), self.votes("ids")), self.votes("weights"))
        return jnp.asarray(table)[leaves]


def _as_precise_as(x: Array, thresholds: np.ndarray, modes: np.ndarray) -> np.ndarray:
    """Thresholds in the samples' type, rounded so that each sample stays on its side."""
    near = thresholds.astype(x.dtype)
    down = np.isin(modes, ["BRANCH_LEQ", "BRANCH_GT"])
    crossed = np.where(down, near > thresholds, near < thresholds)
    return np.where(
        crossed, np.nextafter(near, np.where(down, -np.inf, np.inf).astype(x.dtype)), near
    )


@add_ml("TreeEnsembleRegressor")
def _load_tree_ensemble_regressor(
    x: Array,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attributes: Any,
) -> Array:
    if aggregate_function not in ("SUM", "AVERAGE"):
        raise Refusal(f"takes the {aggregate_function} of its trees, which outjax does not read")
    forest = _Forest(attributes, "target")
    combine = jnp.sum if aggregate_function == "SUM" else jnp.mean
    return transformed(combine(forest.scores(rows(x), n_targets), 1) + forest.base, post_transform)


@add_ml("TreeEnsembleClassifier")
def _load_tree_ensemble_classifier(
    x: Array, *, classlabels_int64s: Ints, post_transform: str = "NONE", **attributes: Any
) -> list[Array]:
    forest, count = _Forest(attributes, "class"), len(classlabels_int64s)
    scores = forest.scores(rows(x), count).sum(1)
    if count > 2:
        scores += forest.base
        return [
            labels_of(jnp.argmax(scores, 1), classlabels_int64s),
            transformed(scores, post_transform),
        ]
    # Two classes have one score: the second's probability, or its margin if any vote is negative.
    is_margin = forest.votes("weights").min() < 0
    plain = ("NONE", "LOGISTIC") if is_margin else ("NONE",)
    if forest.votes("ids").any() or len(forest.base) > 1 or post_transform not in plain:
        raise Refusal("scores two classes in a way that runtimes disagree on")
    score = scores[:, :1] + forest.base
    both = jnp.concatenate([-score if is_margin else 1 - score, score], 1)
    wins = score[:, 0] > (0 if is_margin else 0.5)
    return [labels_of(wins, classlabels_int64s), transformed(both, post_transform)]
