"""Each Keras has its own class for a dtype policy. All of them take a policy's name."""

from __future__ import annotations

from collections.abc import Iterator

from ...model import layer_facts
from ...model.graph import Component
from ..interface import Migration, Note, Pass, inexpressible


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    policy = layer.settings.get("dtype")
    if isinstance(policy, Component) and policy.class_name in ("Policy", "PolicyV1"):
        layer.settings["dtype"] = policy.name
        yield Note("Keras 2's Policy class is gone; its name says the same.")


def _reverse(layer: Component, migration: Migration) -> Iterator[Note]:
    """Write a layer's dtype policy as a name that the reader takes, or else leave it out."""
    policy, reader = layer.settings.get("dtype"), migration.reader
    if mode := layer_facts.quantization_mode(layer.settings):
        # Only the Keras that wrote the weights, or the installed one, is known to read them.
        oldest_that_fits = min(migration.source.version or (3,), migration.target)
        if reader.is_before(*oldest_that_fits):
            yield inexpressible(f"It is quantized to {mode}, which each release stores anew.")
        return
    if isinstance(policy, Component) and layer.is_operation:
        del layer.settings["dtype"]  # Some releases saved one, and none used it.
    elif isinstance(policy, Component):
        policy = layer.settings["dtype"] = policy.name
    if layer.class_name == "InputLayer":
        if reader.is_javascript and policy not in ("bool", "string"):
            # TensorFlow.js has one type of integer, and one of float.
            layer.settings["dtype"] = "int32" if "int" in str(policy) else "float32"
    elif reader.is_javascript and layer.settings.pop("dtype", None) not in (None, "float32"):
        yield Note(f"the dtype {policy}, as TensorFlow.js computes in float32", "left out")
    elif layer.graph or (
        reader.is_before(3) and layer_facts.of(layer.class_name).chooses_its_dtype
    ):
        # A model's layers have their own dtypes, and a lookup gives whole numbers under any policy.
        layer.settings.pop("dtype", None)


PASS = Pass("dtype_policy", _rewrite, reverse=_reverse)
