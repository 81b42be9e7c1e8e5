"""A model as a checkpoint: what Keras would save, and every path by which it would load."""

from __future__ import annotations

import contextlib
import functools
import json
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any

from ..base import names
from ..base.blob import Blob, MemoryBlob
from ..base.errors import KerasFileError
from ..model import layer_facts, preset
from ..model.checkpoint import Document, Node, Weight, assemble
from ..model.live import Link, LiveLayer, LiveModel, live
from ..tensors.tensor import ArrayTensor, ComputedTensor, Tensor, as_dtype
from . import signatures
from .keras_internals import import_keras, private, to_numpy, without_tensorflow

_OPTIONS = (
    *("equation", "activation", "recurrent_activation", "data_format", "interpolation"),
    *("padding", "kernel_size", "pool_size", "strides", "reset_after"),
)


@functools.cache
def _saves_nested_lists() -> bool:
    """Whether this Keras follows a list inside a list. Older ones reach its layers elsewhere."""
    paths = []

    class Recorder(private("saving.saving_lib.H5IOStore")):  # type: ignore[misc]
        def __init__(self) -> None:
            pass

        def __bool__(self) -> bool:
            return True

        def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
            paths.append(path)
            return {}

    nested = [[import_keras().layers.Identity(name="probe")]]
    private("saving.saving_lib._save_container_state")(nested, Recorder(), None, "list", set())
    return bool(paths)


def _built_in_base(saveable: Any) -> str | None:
    if isinstance(saveable, import_keras().optimizers.Optimizer):
        return "Optimizer"
    bases = (
        kind.__name__
        for kind in type(saveable).__mro__
        # KerasHub had this class before Keras did.
        if kind.__module__.startswith("keras.src.") or kind.__name__ == "ReversibleEmbedding"
    )
    base = next(bases, None)
    return base if base not in ("Layer", "Model", "Operation", "Wrapper") else None


class _Walk:
    def __init__(self, model: Any, allocated: bool, as_preset: bool = False) -> None:
        self.keras, self.allocated = import_keras(), allocated
        self.saveable = private("saving.keras_saveable.KerasSaveable")
        self.attributes = private("saving.saving_lib._walk_saveable")
        self.nested = _saves_nested_lists()
        self.paths: dict[int, str] = {}
        self.objects: dict[str, Any] = {}
        self.nodes: dict[str, Node] = {}
        self.newer_paths: dict[str, int] = {}  # Where a later Keras would save an object.
        self.variables: dict[int, str] = {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Reading every attribute wakes deprecation notices.
            self.visit(model.backbone if as_preset else model, "", None)
            if as_preset:
                self.add_head(model)

    def add_head(self, task: Any) -> None:
        """KerasHub saves and loads a task's layers apart from its backbone's."""
        self.visit(task, preset.TASK, None)
        for path, node in self.nodes.items():
            links = live(node).links
            if not path:
                links += (Link(preset.TASK, preset.TASK, preset.TASK),)
            elif names.is_within(path, preset.TASK):
                links = tuple(link for link in links if names.is_within(link.target, preset.TASK))
            self.nodes[path] = replace(node, layer=replace(live(node), links=links))

    def members(
        self, held: Any, relative: str, access: str, above: tuple[int, ...] = ()
    ) -> Iterator[tuple[str, str, Any]]:
        if isinstance(held, self.saveable):
            yield relative, access, held
        elif isinstance(held, list | tuple | dict) and id(held) not in above:
            seen: Counter[str] = Counter()
            for index, item in held.items() if isinstance(held, dict) else enumerate(held):
                if isinstance(item, self.saveable):
                    stem = names.class_key(type(item).__name__)
                elif isinstance(item, list | tuple | dict):
                    stem = "container"
                else:
                    continue
                place = f"{relative}/{names.numbered(stem, seen[stem])}"
                seen[stem] += 1
                yield from self.members(item, place, f"{access}/{index}", (*above, id(held)))

    def visit(self, saveable: Any, path: str, position: int | None) -> None:
        self.paths[id(saveable)], self.objects[path] = path, saveable
        self.nodes[path] = Node()  # Keeps parents ahead of their children.
        weights, loads = self.own_weights(saveable, path)
        positions = {id(layer): i for i, layer in enumerate(getattr(saveable, "_layers", ()))}
        links = {}
        # Asking Keras for a layer's attributes takes a millisecond, so plain ones are skipped.
        is_plain = type(saveable).__module__.startswith("keras.src.layers.") and not (
            positions or saveable._metrics
        )
        for attribute, held in () if is_plain else self.attributes(saveable):
            for relative, access, child in self.members(held, attribute, attribute):
                if relative.count("/") > 1 and not self.nested:
                    self.newer_paths[names.join(path, relative)] = id(child)
                    continue
                if id(child) not in self.paths:
                    self.visit(child, names.join(path, relative), positions.get(id(child)))
                links[relative] = Link(relative, self.paths[id(child)], access)
        base = _built_in_base(saveable)
        held = [self.paths.get(id(layer)) for layer in getattr(saveable, "_layers", ())]
        sublayers = tuple(dict.fromkeys(filter(None, held)))
        layer = LiveLayer(
            type(saveable).__name__,
            _optimizer_options(saveable) if base == "Optimizer" else _options(saveable),
            position,
            base=base,
            links=tuple(links.values()),
            sublayers=sublayers,
            sublayers_by_key=self.by_key(sublayers, links.values()),
            flat_weights=self.flat_weights(saveable) if path else {},
            loads=loads,
            needs_assets=base in layer_facts.LOOKUPS and _lacks_vocabulary(saveable),
            is_built=getattr(saveable, "built", True),
            input_shape=_input_shape(saveable),
            open_weights=_idf_weights(saveable) if base in layer_facts.LOOKUPS else {},
        )
        assets = _vocabulary(saveable) if base in layer_facts.LOOKUPS else {}
        node = Node(weights, assets=assets, layer=layer)
        name = getattr(saveable, "name", None)
        has_vars = hasattr(saveable, "save_own_variables") and isinstance(name, str)
        self.nodes[path] = node.named(name) if has_vars else node

    def by_key(self, sublayers: tuple[str, ...], links: Iterable[Link]) -> tuple[str, ...]:
        dicts: dict[str, dict[str, str]] = {}
        for link in links:
            holder, key = names.split(link.access)
            if (
                holder
                and not key.isdecimal()
                and link.target in sublayers
                and self.objects[link.target].weights
            ):
                dicts.setdefault(holder, {})[key] = link.target
        swaps = {
            old: members[key]
            for members in dicts.values()
            for old, key in zip(members.values(), sorted(members))
        }
        return tuple(swaps.get(path, path) for path in sublayers)

    def flat_weights(self, layer: Any) -> dict[str, Weight]:
        listed = [
            *getattr(layer, "trainable_weights", ()),
            *getattr(layer, "non_trainable_weights", ()),
        ]
        return {
            self.variables.get(id(v), f"{v.path} (not stored)"): Weight(
                Tensor(_shape(v), _dtype(v)), v.name
            )
            for v in listed
        }

    def own_weights(self, saveable: Any, path: str) -> tuple[dict[str, Weight], Any]:
        base = _built_in_base(saveable)
        if base in layer_facts.LOOKUPS or base == "Discretization":
            # They size their one optional weight from what they load.
            is_open = base == "Discretization" or "tf_idf" in _lookup(saveable).output_mode
            return {}, "anything" if is_open else "mirror"
        if not hasattr(saveable, "save_own_variables"):
            return {}, "mirror"
        if base == "Optimizer":
            # An optimizer's `save_own_variables` would copy all of its state, such as Adam's
            # momentum for every weight. To save that memory, we list its variables instead.
            stored = {str(index): v for index, v in enumerate(saveable.variables)}
        else:
            try:
                stored = _own_values(saveable)
            except Exception:
                return {}, "unknown"
        own = [*getattr(saveable, "_trainable_variables", ())]
        own += getattr(saveable, "_non_trainable_variables", ())
        # A layer that a dtype policy has quantized gives None for its scale until it is loaded.
        for key in [key for key, value in stored.items() if value is None]:
            listed = {id(value) for value in stored.values()}
            stored[key] = next(
                (v for v in own if id(v) not in listed and "lora" not in v.name), None
            )
        if any(value is None for value in stored.values()):
            return {}, "unknown"
        weights = {}
        for key, value in stored.items():
            variable = value if isinstance(value, self.keras.Variable) else None
            if variable is None:
                # The layer saves a computed value, such as a kernel with LoRA merged in. To find
                # the variable behind that value, we look for one that has the same shape and is not
                # saved itself.
                listed = {id(other) for other in stored.values()}
                alike = [v for v in own if id(v) not in listed and tuple(v.shape) == _shape(value)]
                variable = next((v for v in alike if "lora" not in v.name), None)
                own = [other for other in own if other is not variable]
            if variable is not None:
                self.variables.setdefault(id(variable), names.join(path, key))
            read = functools.partial(
                _read_variable, value if value is variable else None, saveable, key
            )
            shape, dtype = _shape(value), _dtype(value)
            weights[key] = Weight(
                ComputedTensor(shape, dtype, read) if self.allocated else Tensor(shape, dtype),
                role=variable.name if variable is not None else None,
                trainable=variable.trainable if variable is not None else None,
            )
        return weights, "mirror"

    def paths_of(self, variables: list[Any]) -> tuple[str, ...] | None:
        """None if one of them is not saved as it is, as with LoRA."""
        found = [self.variables.get(id(variable)) for variable in variables]
        return None if None in found else tuple(filter(None, found))


def _plain_option(value: Any) -> Any:
    """A function by its name, if it is Keras's own."""
    if callable(value):
        is_built_in = getattr(value, "__module__", "").startswith("keras.")
        return getattr(value, "__name__", None) if is_built_in else None
    is_sizes = isinstance(value, tuple) and all(isinstance(size, int) for size in value)
    return value if is_sizes or isinstance(value, str | bool) else None


def _options(layer: Any) -> dict[str, Any]:
    return {key: _plain_option(getattr(layer, key)) for key in _OPTIONS if hasattr(layer, key)}


def _optimizer_options(optimizer: Any) -> dict[str, Any]:
    keys = "use_ema", "gradient_accumulation_steps", "initial_accumulator_value"
    options = {key: getattr(optimizer, key) for key in keys if hasattr(optimizer, key)}
    rate = getattr(optimizer, "_learning_rate", None)
    if isinstance(rate, import_keras().Variable) and rate._value is not None:
        options["learning_rate"] = float(to_numpy(rate))
    return options


def _input_shape(layer: Any) -> tuple[int | None, ...] | None:
    """A Sequential's config does not record it."""
    shapes = {
        tuple(tensor.shape)[1:]
        for node in getattr(layer, "_inbound_nodes", ())
        for tensor in node.input_tensors[:1]
    }
    return (None, *shapes.pop()) if len(shapes) == 1 else None


def _vocabulary(layer: Any) -> dict[str, Blob]:
    """What Keras would save beside the weights for a vocabulary that the config does not hold."""
    lookup = _lookup(layer)
    if lookup.input_vocabulary is not None or _lacks_vocabulary(layer):
        return {}
    words = lookup.get_vocabulary(include_special_tokens=True)
    return {"vocabulary.txt": MemoryBlob("\n".join(map(str, words)).encode())}


def _lookup(layer: Any) -> Any:
    return getattr(layer, "_lookup_layer", layer)


def _lacks_vocabulary(layer: Any) -> bool:
    lookup = _lookup(layer)
    return lookup.input_vocabulary is None and not lookup.get_vocabulary(
        include_special_tokens=False
    )


def _idf_weights(layer: Any) -> dict[str, Tensor]:
    if getattr(_lookup(layer), "idf_weights_const", None) is None:
        return {}
    return {key: ArrayTensor(value) for key, value in _own_values(layer).items()}


def _own_values(saveable: Any) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    saveable.save_own_variables(stored)
    return {str(key): value for key, value in stored.items()}


def _read_variable(variable: Any, saveable: Any, key: str) -> Any:
    return to_numpy(_own_values(saveable)[key] if variable is None else variable)


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(map(int, (value if hasattr(value, "shape") else to_numpy(value)).shape))


def _dtype(value: Any) -> Any:
    try:
        return as_dtype(import_keras().backend.standardize_dtype(value.dtype))
    except (AttributeError, ValueError):
        return to_numpy(value).dtype


def describe(
    model: Any, *, allocated: bool = True, as_preset: bool = False, must_be_built: bool = True
) -> LiveModel:
    """The model as a checkpoint whose tensors read its variables; a KerasHub task `as_preset`."""
    keras = import_keras()
    if not isinstance(model, keras.Layer):
        raise KerasFileError(
            f"Expected a Keras 3 model, or the path of one. Received: {type(model).__name__}."
        )
    if must_be_built and not model.built:
        raise KerasFileError(
            f"The model {model.name!r} is not built, so it has no weights yet. Call it on a batch "
            "of data, call `model.build(input_shape)`, or start it with `keras.Input`."
        )
    walk = _Walk(model, allocated, as_preset)
    trainable = walk.paths_of(model.trainable_variables)
    newer = {path: walk.paths[key] for path, key in walk.newer_paths.items() if key in walk.paths}
    described = LiveModel(
        assemble(walk.nodes),
        trainable=trainable,
        newer_paths=newer,
        custom_classes=signatures.of_custom_layers(walk.objects.values()),
    )
    return described.rebased()


def saveables(model: Any, *, as_preset: bool = False) -> dict[str, Any]:
    """The model's own objects, by the path that each is saved under."""
    return _Walk(model, False, as_preset).objects


def _with_odd_shared_object_id(entry: dict[str, Any]) -> dict[str, Any]:
    """Make the `shared_object_id` of a config entry odd, so that it is no object's address.

    Keras uses an object's address in memory as its `shared_object_id`. While it loads a
    Bidirectional, it serializes the inner layer again, with the addresses of new objects. If the
    process that wrote the file also loads it, a new bias initializer can get the address that a
    freed recurrent initializer has in the file, and Keras then takes the one for the other.

    Addresses are even, so adding one keeps the ids distinct: 4096 becomes 4097.
    """
    if isinstance(entry.get("shared_object_id"), int):
        entry["shared_object_id"] |= 1
    return entry


def serialize(model: Any) -> tuple[Document, Document] | None:
    """(config, metadata) as `model.save` writes them, or None if the model has no config."""
    keras = import_keras()
    scope = private("saving.serialization_lib.ObjectSharingScope")
    with contextlib.suppress(NotImplementedError, TypeError, ValueError, OSError):
        with scope(), without_tensorflow(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            text = json.dumps(keras.saving.serialize_keras_object(model))
        config = json.loads(text, object_hook=_with_odd_shared_object_id)
        date = datetime.now().strftime("%Y-%m-%d@%H:%M:%S")
        return Document.of(config), Document.of(
            {"keras_version": keras.__version__, "date_saved": date}
        )
    return None
