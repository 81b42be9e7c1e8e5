"""Each edit as a small value that history and plans share. Paths in them are already resolved."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import msgspec

from ..base import names
from ..base.blob import MemoryBlob
from ..base.errors import KerasFileError
from ..base.shared_mapping import with_entry
from ..model import addressing
from ..model.checkpoint import Checkpoint, Document, Node, Weight, gate_count
from ..model.placement import reannotate
from ..model.training_state import without_state
from ..tensors import transforms
from ..tensors.derived import DerivedTensor
from ..tensors.recipes import Recipe
from ..tensors.tensor import Tensor, as_dtype, dtype_name, is_float, is_number


class Edit(
    msgspec.Struct,
    frozen=True,
    forbid_unknown_fields=True,
    omit_defaults=True,
    tag_field="edit",
    tag=names.class_key,
):
    """One entry of `KerasFileEditor.history`. It prints as the call that makes it."""

    keywords: ClassVar[tuple[str, ...]] = ()
    needs_writable_file: ClassVar[bool] = True

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        raise NotImplementedError

    @property
    def tensors(self) -> list[Tensor]:
        """The values that the user gave it."""
        return []

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Edit:
        return self

    def __repr__(self) -> str:
        values = msgspec.structs.asdict(self).items()
        shown = (f"{k}={v!r}" if k in self.keywords else repr(v) for k, v in values)
        return f"{names.class_key(type(self).__name__)}({', '.join(shown)})"


def node_at(checkpoint: Checkpoint, path: str) -> Node:
    if (node := checkpoint.root.get(path)) is None:
        raise KerasFileError(f"object {path!r} not found.", file=checkpoint.label, path=path)
    return node


def _weight(checkpoint: Checkpoint, path: str, key: str) -> Weight:
    if (weight := node_at(checkpoint, path).weights.get(key)) is None:
        raise KerasFileError(
            f"weight {key!r} not found in {path!r}.", file=checkpoint.label, path=path
        )
    return weight


def check_key(key: str) -> None:
    if key in ("", ".", "..", "vars") or set(key) & set("/\\") or names.printable(key) != key:
        raise KerasFileError(
            f"{key!r} cannot be a key: it must be printable, without slashes, and not `vars`. "
            "To give an object another parent, use `move_object`."
        )


def asset(name: str, data: bytes) -> MemoryBlob:
    """An asset from a plan, whose name must stay inside its object's folder."""
    for key in name.split("/"):
        check_key(key)
    return MemoryBlob(data)


def _check_free(checkpoint: Checkpoint, parent: str, key: str) -> None:
    check_key(key)
    node = checkpoint.root.get(parent) or Node()
    if key in node.children or key in node.weights or key in node.extras or key in node.assets:
        raise KerasFileError(
            f"{names.join(parent, key)!r} already exists. Rename or delete what is there first.",
            file=checkpoint.label,
            path=names.join(parent, key),
        )


def _put(checkpoint: Checkpoint, path: str, node: Node) -> Checkpoint:
    """Put an object where there is none."""
    _check_free(checkpoint, *names.split(path))
    for ancestor in names.ancestors(path):
        if checkpoint.root.get(ancestor) is None:
            _check_free(checkpoint, *names.split(ancestor))
    return checkpoint.with_root(checkpoint.root.with_node(path, node))


def _set_weights(checkpoint: Checkpoint, path: str, changes: dict[str, Any]) -> Checkpoint:
    """Set weights by key; None removes one."""
    weights = node_at(checkpoint, path).weights
    if all(weight and key in weights for key, weight in changes.items()):
        for key, weight in changes.items():
            weights = with_entry(weights, key, weight)
    else:
        merged = {**weights, **changes}
        weights = {key: merged[key] for key in sorted(merged, key=names.natural) if merged[key]}
    return checkpoint.with_weights(path, weights)


def with_tensor(weight: Weight, tensor: Tensor) -> Weight:
    same_type = tensor.dtype == weight.tensor.dtype
    attributes = {k: v for k, v in weight.attributes.items() if same_type or k != "dtype"}
    return replace(weight, tensor=tensor, attributes=attributes)


def _require_child(path: str) -> None:
    if not path:
        raise KerasFileError("The model itself cannot be moved or deleted. Name an object in it.")


class _Adding(Edit, frozen=True):
    path: str
    weights: dict[str, Tensor]

    @property
    def tensors(self) -> list[Tensor]:
        return list(self.weights.values())

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Edit:
        return type(self)(self.path, {key: change(each) for key, each in self.weights.items()})


class AddObject(_Adding, frozen=True):
    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        _require_child(self.path)
        if checkpoint.root.get(self.path):
            checkpoint = DeleteObject(self.path).apply(checkpoint)
        return AddWeights(self.path, self.weights).apply(_put(checkpoint, self.path, Node()))


class AddWeights(_Adding, frozen=True):
    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        present, changes = node_at(checkpoint, self.path).weights, {}
        for key, tensor in self.weights.items():
            if key not in present:
                _check_free(checkpoint, self.path, key)
                changes[key] = Weight(tensor)
            elif present[key].tensor.shape == tensor.shape:
                changes[key] = with_tensor(present[key], tensor)
            else:
                changes[key] = replace(with_tensor(present[key], tensor), origin=None)
        return _set_weights(checkpoint, self.path, changes)


class MoveObject(Edit, frozen=True):
    path: str
    new_path: str

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        _require_child(self.path)
        node = node_at(checkpoint, self.path)
        if self.new_path == self.path:
            return checkpoint
        if names.is_within(self.new_path, self.path):
            raise KerasFileError(
                f"cannot move {self.path!r} into itself.", file=checkpoint.label, path=self.path
            )
        _check_free(checkpoint, *names.split(self.new_path))
        return _put(DeleteObject(self.path).apply(checkpoint), self.new_path, node)


class RenameObject(Edit, frozen=True):
    path: str
    new_name: str

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        _require_child(self.path)
        node_at(checkpoint, self.path)
        parent, key = names.split(self.path)
        if key == self.new_name:
            return checkpoint
        _check_free(checkpoint, parent, self.new_name)
        holder = checkpoint.root[parent]
        children = {self.new_name if k == key else k: c for k, c in holder.children.items()}
        return checkpoint.with_root(
            checkpoint.root.with_node(parent, replace(holder, children=children))
        )


class DeleteObject(Edit, frozen=True):
    path: str

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        _require_child(self.path)
        node_at(checkpoint, self.path)
        return checkpoint.with_root(checkpoint.root.with_node(self.path, None))


def _as_copy(node: Node) -> Node:
    """A copy has its own identity, no optimizer slots, and no layer name to be matched by."""

    def detach(path: str, inner: Node) -> Node:
        weights = {key: replace(w, origin=None) for key, w in inner.weights.items()}
        layer = inner.layer and replace(inner.layer, config_path=None, position=None)
        return replace(inner, weights=weights, layer=layer, identity=object())

    copied = node.mapped(detach)
    groups = {key: dict(attributes) for key, attributes in copied.groups.items()}
    groups.get("vars", {}).pop("name", None)
    return replace(copied, name=None, groups=groups)


class CopyObject(Edit, frozen=True):
    path: str
    new_path: str

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        return _put(checkpoint, self.new_path, _as_copy(node_at(checkpoint, self.path)))


class Subtree:
    """An object from another file. A plan stores it whole."""

    def __init__(self, node: Node) -> None:
        self.node = node


class ImportObject(Edit, frozen=True):
    path: str
    new_path: str
    source: str
    content: Subtree

    @property
    def tensors(self) -> list[Tensor]:
        return [weight.tensor for weight in self.content.node.all_weights().values()]

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        return _put(checkpoint, self.new_path, _as_copy(self.content.node))

    def __repr__(self) -> str:
        return f"copy_object({self.path!r}, {self.new_path!r}, source={self.source!r})"


class RenameWeight(Edit, frozen=True):
    path: str
    key: str
    new_key: str

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        weight = _weight(checkpoint, self.path, self.key)
        if self.new_key == self.key:
            return checkpoint
        _check_free(checkpoint, self.path, self.new_key)
        return _set_weights(checkpoint, self.path, {self.key: None, self.new_key: weight})


class DeleteWeight(Edit, frozen=True):
    path: str
    key: str

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        _weight(checkpoint, self.path, self.key)
        return _set_weights(checkpoint, self.path, {self.key: None})


class ReplaceWeight(Edit, frozen=True):
    path: str
    key: str
    value: Tensor

    @property
    def tensors(self) -> list[Tensor]:
        return [self.value]

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Edit:
        return ReplaceWeight(self.path, self.key, change(self.value))

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        weight, place = _weight(checkpoint, self.path, self.key), names.join(self.path, self.key)
        old, new = weight.tensor, self.value
        if new.shape != old.shape:
            raise KerasFileError(
                f"expected shape {old.shape} for {place!r}. Received: "
                f"{new.shape}. To change the shape, use `resize_weight` or `add_weights`.",
                file=checkpoint.label,
                path=place,
            )
        kinds = {dtype_name(old.dtype), dtype_name(new.dtype)}
        if is_number(old.dtype) and is_number(new.dtype):
            new = transforms.cast(new, old.dtype, f"The new value of {place!r}")
            # A value out of range fails this edit. What is derived is read only by the save.
            for _ in () if isinstance(self.value, DerivedTensor) else new._blocks():
                pass
        elif len(kinds) > 1:
            raise KerasFileError(
                f"expected {dtype_name(old.dtype)} values for {place!r}. "
                f"Received: {dtype_name(new.dtype)}.",
                file=checkpoint.label,
                path=place,
            )
        return _set_weights(checkpoint, self.path, {self.key: with_tensor(weight, new)})


class ResizeWeight(Edit, frozen=True):
    path: str
    key: str
    shape: tuple[int, ...]
    fill: float = 0
    keywords = ("fill",)

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        weight = _weight(checkpoint, self.path, self.key)
        old, place = weight.tensor, names.join(self.path, self.key)
        if not is_number(old.dtype) or any(size < 0 for size in self.shape):
            raise KerasFileError(f"Cannot resize {place!r} ({old.dtype}) to {self.shape}.")
        fill = transforms.cast(
            transforms.filled((), as_dtype("float64"), self.fill), old.dtype, "`fill`"
        )
        base = transforms.filled(self.shape, old.dtype, fill[()])
        resized = transforms.overlay(old, base, gate_count(checkpoint.root, self.path))
        return _set_weights(checkpoint, self.path, {self.key: with_tensor(weight, resized)})


class Cast(Edit, frozen=True):
    dtype: str
    pattern: str | None = None

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        dtype = as_dtype(self.dtype)
        if dtype.name not in ("float16", "bfloat16", "float32", "float64"):
            raise KerasFileError(
                f"Expected float16, bfloat16, float32 or float64 to cast to. Received: "
                f"{self.dtype!r}. Smaller types need scales: use `model.quantize` in Keras."
            )
        selected = addressing.select(checkpoint, self.pattern).all_weights().keys()
        # Optimizer state is cast only by a pattern that matches nothing else.
        chosen = selected & without_state(checkpoint.root).all_weights().keys() or (
            selected if self.pattern else set()
        )

        def cast(path: str, node: Node) -> Node:
            # A quantized layer's scales keep their precision.
            if any(w.tensor.dtype.name in ("int8", "uint8") for w in node.weights.values()):
                return node
            weights = dict(node.weights)
            for key, weight in node.weights.items():
                if (place := names.join(path, key)) in chosen and is_float(weight.tensor.dtype):
                    label = f"{checkpoint.label}: {place!r}"
                    weights[key] = with_tensor(weight, transforms.cast(weight.tensor, dtype, label))
            return replace(node, weights=weights)

        return checkpoint.with_root(checkpoint.root.mapped(cast))


class StripOptimizer(Edit, frozen=True):
    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint.with_root(without_state(checkpoint.root))


class SetConfig(Edit, frozen=True):
    """A write through `editor.config`."""

    config: dict[str, Any] | None

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        if self.config is None:
            return replace(checkpoint, config=None)
        config = Document.of(self.config)
        root = reannotate(checkpoint.root, checkpoint.architecture, config.model)
        return replace(checkpoint, root=root, config=config, config_source="user")

    def __repr__(self) -> str:
        return "config = {...}"


class SetMetadata(Edit, frozen=True):
    """A write through `editor.metadata`."""

    metadata: dict[str, Any]

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint.with_metadata(Document.of(self.metadata))

    def __repr__(self) -> str:
        return f"metadata.update({self.metadata!r})"


class Average(Edit, frozen=True):
    """`means` has the recipe for each weight, with the other checkpoints' values in it."""

    call: str
    means: dict[str, Recipe]

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        tensors = {path: weight.tensor for path, weight in checkpoint.root.all_weights().items()}
        means = {path: recipe.build(tensors) for path, recipe in self.means.items()}

        def averaged(path: str, node: Node) -> Node:
            weights = {
                key: replace(weight, tensor=means.get(names.join(path, key), weight.tensor))
                for key, weight in node.weights.items()
            }
            return replace(node, weights=weights)

        return checkpoint.with_root(checkpoint.root.mapped(averaged))

    def __repr__(self) -> str:
        return self.call
