"""Giving the layers of a file's config their weights, whatever container the file is.

Each container has its own way to say which weights are a layer's: a path in Keras 3, a flat list
under the layer's name in a legacy file, a graph of objects in TensorFlow. All three become objects
by their Keras 3 paths here, and `owners.attach` hands those to the layers.
"""

from __future__ import annotations

from dataclasses import replace

from ..base import names
from ..edits import optimizer_slots, owned_slots
from ..edits.owned_slots import StoredOptimizer
from ..edits.steps import Step
from ..model import owners
from ..model.checkpoint import Checkpoint, Node
from ..model.graph import Component
from ..model.live import LiveModel
from ..model.old_keys import current_paths
from ..model.owned import OwnedWeight
from ..model.owners import Objects
from ..model.placement import annotate
from ..model.provenance import Layout
from ..model.training_state import training_state, without_state
from . import lora, optimizer_state, tf_checkpoint_layout
from .interface import Attached
from .legacy_layout import LayerTree


def has_keras_paths(saved: Checkpoint) -> bool:
    """Whether the file stores a tree of layers, as a `.keras` or a `.weights.h5` does."""
    return saved.provenance.layout in (Layout.KERAS3, Layout.OLD_KEYS)


def state_left_out(path: str, kind: str = "optimizer") -> Step:
    why = "each epoch resets it" if kind == "metrics" else "it cannot be carried over exactly"
    return Step("leave out", path, None, f"{kind} state is left out: {why}")


def _variables(path: str, node: Node) -> list[OwnedWeight]:
    return [owners.saved_weight(names.join(path, key), w) for key, w in node.weights.items()]


def _has_keras_3_state(saved: Checkpoint) -> bool:
    """Whether the checkpoint's optimizer variables are in Keras 3's order already.

    They are in a file from Keras 3, and also in an old file whose model has been edited.
    """
    is_edited = saved.provenance.has_old_config
    return is_edited or not (saved.provenance.is_before(3) or saved.provenance.is_read_only)


def _keras_3_optimizer(node: Node, variables: list[OwnedWeight]) -> StoredOptimizer | None:
    """The optimizer that Keras 3 stored at `node`, whose own weights are `variables`.

    A LossScaleOptimizer has the real one as its `inner_optimizer`. Returns None for any other
    optimizer that has data in an object below it.
    """
    inner = node.children.get("inner_optimizer")
    if inner is None:
        is_plain = not any(child.holds_data() for child in node.children.values())
        return StoredOptimizer(node.name, variables) if is_plain else None
    # `variables` ends with those of the inner optimizer. The ones before them are the wrapper's.
    loss_scale = variables[: len(variables) - len(inner.weights)]
    inner_variables = _variables("optimizer/inner_optimizer", inner)
    return StoredOptimizer(inner.name, inner_variables, loss_scale)


def _stored_optimizer(
    saved: Checkpoint, model: Component, objects: Objects
) -> StoredOptimizer | None:
    """The model's own optimizer in Keras 3's order. None if it cannot be carried over."""
    node = saved.root[owned_slots.PATH]
    variables = _variables(owned_slots.PATH, node)
    if _has_keras_3_state(saved):
        return _keras_3_optimizer(node, variables)
    weights = (weight for owned in objects.values() for weight in owned.weights.values())
    if not all(weight.is_as_saved for weight in weights):
        return None  # The slots of a mirrored kernel, for one, would have to be mirrored too.
    if saved.provenance.is_read_only:  # A TensorFlow checkpoint or a SavedModel.
        return tf_checkpoint_layout.stored_optimizer(saved, model, objects)
    old = optimizer_state.optimizer_of(model)
    if old is None:
        return None
    reordered = optimizer_state.in_keras_3_order(variables, old)
    return StoredOptimizer(old.name, reordered) if reordered else None


def _attach_optimizer(
    optimizer: StoredOptimizer, saved: Checkpoint, model: Component, objects: Objects
) -> None:
    """Give each weight among `objects` its slots from the optimizer.

    Which slot belongs to which weight is worked out on the tree of layers that was trained.
    """
    if has_keras_paths(saved):
        current = current_paths(saved.root)
        # {a weight's path in the file: its path under today's keys}
        paths_now = {
            weight.origin: names.join(current[path], key)
            for path, node in saved.root.walk()
            for key, weight in node.weights.items()
            if weight.origin
        }
        owned_slots.attach(optimizer, objects, model, saved, paths_now)
        return
    # A legacy file or a TensorFlow checkpoint has no such tree, so one is made from `objects`.
    tree = annotate(owners.tree_of(objects), model)
    paths = {path: path for path in tree.all_weights()}
    trained_on = Checkpoint(tree, baseline=tree, trainable=optimizer.trained)
    owned_slots.attach(optimizer, objects, model, trained_on, paths)


def _has_taken_steps(saved: Checkpoint, optimizer: Node, model: Component) -> bool:
    """Whether the optimizer may have any state to lose. One makes its slots in its first step."""
    if optimizer_slots.has_slots(optimizer):
        return True
    if not saved.provenance.is_read_only:
        return False
    # TensorFlow may keep the slots beside the weights. And some optimizers never have any.
    old = optimizer_state.optimizer_of(model)
    has_slots_elsewhere = any(".OPTIMIZER_SLOT" in path for path in saved.root.all_weights())
    return has_slots_elsewhere or old is None or not old.slot_runs


def _attach_training_state(saved: Checkpoint, model: Component, objects: Objects) -> list[Step]:
    """Attach each optimizer that can be carried over.

    Returns the plan's steps for those, and for what is left out.
    """
    steps, current = [], current_paths(saved.root)
    for path, kind in training_state(saved.root).items():
        node = saved.root[path]
        if path.endswith(".OPTIMIZER_SLOT") or not node.holds_data():
            continue  # The plan's step for the optimizer also covers its slots.
        optimizer = _stored_optimizer(saved, model, objects) if path == owned_slots.PATH else None
        if optimizer:
            _attach_optimizer(optimizer, saved, model, objects)
            if not _has_keras_3_state(saved):
                steps.append(Step("upgrade", path, path, "its state, in Keras 3's layout"))
        elif kind == "optimizer" and _has_keras_3_state(saved) and has_keras_paths(saved):
            # Its slots cannot be given to weights, so it is kept whole, as an object of its own.
            for place, owned in owners.objects_of(Node().with_node(path, node)).items():
                kept = replace(owned, class_name="Optimizer", is_training_state=True)
                objects[current.get(place, place)] = kept
        elif kind == "metrics" or _has_taken_steps(saved, node, model):
            steps.append(state_left_out(path, kind))
    return steps


def attach_weights(saved: Checkpoint, model: Component, wanted: LiveModel | None) -> Attached:
    """Give `model`, which is from the file's config, all that the file stores for it.

    A file without a config has a model without layers, which gets every object itself. `wanted` is
    the user's model, if there is one. It can settle what such a file leaves open.
    """
    is_by_order = False
    if has_keras_paths(saved):
        objects = owners.objects_of(without_state(saved.root))
        lora.merge_adapters(objects, model)
    else:
        tree = LayerTree(saved, wanted)
        if saved.provenance.layout is Layout.FLAT:
            tree.add_legacy_file(model)
        else:
            tf_checkpoint_layout.unfold(saved, tree, model)
        objects, is_by_order = tree.objects, tree.is_by_order
    steps = _attach_training_state(saved, model, objects)
    owners.attach(model, objects)
    return Attached(is_by_order, tuple(steps))
