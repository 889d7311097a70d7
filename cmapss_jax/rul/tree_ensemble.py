"""Decision trees with a vector in each leaf: their storage, their evaluation in JAX, and their held-out evaluation."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from cmapss_jax.training.devices import get_compiler_options, map_blocks

if TYPE_CHECKING:
    from sklearn.tree._tree import Tree  # ty: ignore[import-not-found]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TreeEnsemble:
    """The concatenated nodes of all trees. A leaf is its own child."""

    root_indices: np.ndarray  # [tree_count]
    feature_indices: np.ndarray  # [node_count]
    thresholds: np.ndarray  # [node_count]
    child_indices: np.ndarray  # [node_count, 2]
    leaf_indices: np.ndarray  # [node_count] rows of `leaf_values`
    leaf_values: np.ndarray  # [leaf_count, bin_count]
    max_depth: int = dataclasses.field(metadata={"static": True})

    def sum_leaves(self, features: np.ndarray) -> np.ndarray:
        """Returns the sum over trees, shape [row_count, bin_count], for `features` [row_count, feature_count]."""
        gather = functools.partial(np.ascontiguousarray(features).take, axis=0)
        return map_blocks(_compile_leaf_sum(), self, gather, np.arange(len(features)), block_size=1024)


@functools.cache
def _compile_leaf_sum() -> Callable[..., jax.Array]:
    def sum_leaves(trees: TreeEnsemble, features: Float[Array, "rows features"]) -> Float[Array, "rows bins"]:
        chex.assert_rank(features, 2)

        def select_children(_: int, node_indices: Int[Array, " rows"]) -> Int[Array, " rows"]:
            values = jnp.take_along_axis(features, trees.feature_indices[node_indices][:, None], axis=1)[:, 0]
            return trees.child_indices[node_indices, (values > trees.thresholds[node_indices]).astype(int)]

        def add_tree(total: Float[Array, "rows bins"], root_index: Int[Array, ""]) -> tuple[jax.Array, None]:
            node_indices = jax.lax.fori_loop(0, trees.max_depth, select_children, jnp.full(len(features), root_index))
            return total + trees.leaf_values[trees.leaf_indices[node_indices]], None

        initial_total = jnp.zeros((len(features), trees.leaf_values.shape[1]))
        return jax.lax.scan(add_tree, initial_total, jnp.asarray(trees.root_indices))[0]

    return jax.jit(sum_leaves, compiler_options=get_compiler_options(single_threaded=True))


class FittedTree(NamedTuple):
    """One tree during training."""

    structure: "Tree"
    leaf_values: np.ndarray  # [leaf_count, bin_count]
    is_held_out: np.ndarray  # [unit_count] True for the units that it was fitted without


def fit_tree_structure(features: np.ndarray, outputs: np.ndarray, weights: np.ndarray, **options: float) -> "Tree":
    """Fits an extremely randomized regression tree (Geurts et al. 2006), with the `options` of scikit-learn's."""
    import sklearn
    from sklearn.tree import ExtraTreeRegressor

    with sklearn.config_context(skip_parameter_validation=True):
        return ExtraTreeRegressor(**options).fit(features, outputs, weights, check_input=False).tree_


def find_leaves(structure: "Tree", features: np.ndarray) -> np.ndarray:
    """Returns the index of each row's leaf among the tree's leaves, for float32 `features`."""
    return (np.cumsum(structure.children_left < 0) - 1)[structure.apply(features)]


def sum_held_out_leaves(trees: Sequence[FittedTree], features: np.ndarray, unit_indices: np.ndarray) -> np.ndarray:
    """Returns each row's sum [row_count, bin_count] over the trees that were fitted without its unit."""
    sums = np.zeros((len(features), trees[0].leaf_values.shape[1]), np.float32)
    for _, group in itertools.groupby(trees, key=lambda tree: tree.is_held_out.tobytes()):
        group = list(group)
        mask = group[0].is_held_out[unit_indices]
        held_out_features = features[mask]
        sums[mask] += sum(tree.leaf_values[find_leaves(tree.structure, held_out_features)] for tree in group)
    return sums


def concatenate_trees(trees: Sequence[FittedTree]) -> TreeEnsemble:
    """Returns `trees` in the form that a run stores."""
    structures = [tree.structure for tree in trees]
    node_counts = [structure.node_count for structure in structures]
    root_indices = np.cumsum(node_counts) - node_counts
    child_indices = np.concatenate([np.c_[tree.children_left, tree.children_right] for tree in structures])
    is_leaf = child_indices[:, 0] < 0
    child_indices += np.repeat(root_indices, node_counts)[:, None]
    child_indices[is_leaf] = np.flatnonzero(is_leaf)[:, None]
    return TreeEnsemble(
        root_indices=root_indices.astype(np.int32),
        feature_indices=np.concatenate([np.maximum(tree.feature, 0) for tree in structures]).astype(np.int32),
        thresholds=np.concatenate([tree.threshold for tree in structures]).astype(np.float32),
        child_indices=child_indices.astype(np.int32),
        leaf_indices=np.maximum(np.cumsum(is_leaf) - 1, 0).astype(np.int32),
        leaf_values=np.concatenate([tree.leaf_values for tree in trees]).astype(np.float16),
        max_depth=int(max(tree.max_depth for tree in structures)),
    )


def make_interpolation_matrix(points: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Returns the linear map [knot_count, point_count] from values at `knots` to `points`, constant outside them."""
    return np.array([np.interp(points, knots, basis) for basis in np.eye(len(knots))], np.float32)
