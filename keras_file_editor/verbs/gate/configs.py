"""What a config would make a loader run, import or open."""

from __future__ import annotations

import builtins
import re
from collections.abc import Iterator
from typing import Any

from ...analysis.bytecode.identity import source_of
from ...model.entries import Entry, entries
from ...runtime import safe_config
from . import graphs

# Keras 2 looks the function of an op layer up anywhere in TensorFlow, so `io.write_file` would run.
_COMPUTING_MODULES = re.compile(
    r"(compat\.v[12]\.)?(math|nn|linalg|image|signal|random|strings|sparse|ragged|bitwise"
    r"|__operators__|dtypes|experimental\.numpy)\.[\w.]+"
)
_ALSO_ACTIVATIONS = ("abs", "sum", "max", "min")  # Python has built-ins of these names too.


def _bytecode_in(entry: Entry) -> Iterator[str]:
    """Each piece of encoded Python bytecode in the entry, in any form that a Keras has written."""
    config = entry["config"] if isinstance(entry["config"], dict) else {}
    if entry["class_name"] == "__lambda__":
        yield str(config.get("code", config.get("value", "")))
    if entry["class_name"] == "Lambda":
        for saved in map(config.get, ("function", "output_shape", "mask")):
            if isinstance(saved, dict) and saved.get("class_name") == "__tuple__":
                saved = saved.get("items") or saved.get("config")
            # A function is saved as `[code, defaults, closure]`, and a plain shape has no text.
            if isinstance(saved, list) and saved and isinstance(saved[0], str):
                yield saved[0]
        if config.get("function_type") == "lambda" and isinstance(config.get("function"), str):
            yield config["function"]


def _is_computing_function(name: str) -> bool:
    """Whether a function of TensorFlow's API, such as `math.add`, is known to only compute.

    At the API's top level, a function is named after its operation: `gather_nd` is `GatherNd`.
    """
    from ...ops.tables import TENSORFLOW

    plain = re.sub(r"^compat\.v[12]\.|^raw_ops\.", "", name)
    as_operation = plain if plain[:1].isupper() else plain.title().replace("_", "")
    is_known = plain in TENSORFLOW or graphs.is_listed(as_operation)
    return is_known or bool(_COMPUTING_MODULES.fullmatch(name))


def _objections_to(entry: Entry) -> Iterator[str]:
    """A sentence for each thing that loading this one entry would run, import or open."""
    kind, module = entry["class_name"], entry.get("module", "builtins")
    config = entry["config"] if isinstance(entry["config"], dict) else {}
    for saved in _bytecode_in(entry):
        yield f"Python bytecode: {source_of(saved)}"
    if what := safe_config.file_loaded_by(entry):
        yield f"A layer that holds {what}."
    # A function is saved as `{"class_name": "function", "config": "relu"}`.
    name = str(entry["config"] if kind == "function" else kind)
    is_pythons_own = (
        module == "builtins" and hasattr(builtins, name) and name not in _ALSO_ACTIVATIONS
    )
    if is_pythons_own or (isinstance(module, str) and not safe_config.is_known(entry, custom=())):
        yield f"A config that names {module}.{name}, which loading would import."
    function = config.get("function") if kind in ("TFOpLambda", "SlicingOpLambda") else None
    if function is not None and not _is_computing_function(str(function)):
        yield f"A layer that calls tf.{function}, which is not known to only compute."
    node = config.get("node_def") if kind == "TensorFlowOpLayer" else None
    if isinstance(node, dict) and not graphs.is_listed(str(node.get("op"))):
        yield f"A layer that runs {node.get('op')}, which is not known to only compute."


def objections(config: Any) -> Iterator[tuple[str, str]]:
    """(a layer's name, a sentence) for each thing that loading the config would run, import or
    open.
    """
    layer = ""
    for entry in entries(config):
        # An entry that is no layer, such as an activation, belongs to the last layer before it.
        layer = safe_config.layer_named_by(entry) or layer
        for sentence in _objections_to(entry):
            yield layer, sentence
