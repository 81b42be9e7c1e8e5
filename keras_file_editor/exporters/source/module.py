"""A model as a Python module whose `build()` makes it, written as a person would write it."""

from __future__ import annotations

import ast
import builtins
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ...base.errors import KerasFileError
from ...base.ordering import inputs_first
from ...model.graph import Component, Value
from ...runtime.keras_internals import import_keras
from ...runtime.shapes import Spec
from . import classes as own_classes
from . import folding, loops, naming, printing, shape_methods, sizes
from .expanding import expanded
from .from_graph import Attribute, Program
from .helpers import HELPERS, PRIVATE_CLASSES
from .layout import as_identifier
from .tree import Function

_DEFINITIONS = HELPERS | PRIVATE_CLASSES
_RESERVED = {
    *("keras", "layers", "ops", "np", "self", "kwargs", "training", "EPSILON", "MOMENTUM"),
    *(*_DEFINITIONS, *dir(builtins)),
}


def _improve(program: Program, reserved: set[str]) -> dict[Function, Function]:
    """Fold the program's repeats and name everything in it, in place.

    Returns {each original function: the one that it was merged into, or itself}. Raises if the
    program no longer builds the same model.
    """
    main = program.functions[-1]  # The function of the whole model, which will be `build`.
    calls_before = expanded(main)
    merged_into = folding.merge_equal_models(program.functions)
    folding.fold_blocks(program.functions)
    folding.share_long_settings(program.functions)
    program.functions = folding.in_order_of_use(main)
    sizes.make_sizes_arguments(program.functions)
    program.constants = sizes.name_shared_numbers(program.functions)
    global_names = naming.name_functions(program.functions, reserved)
    layer_attributes = set(dir(import_keras().layers.Identity(name="identity")))
    for function in program.functions:
        loops.roll(function)
        naming.join_expressions(function)
        naming.name_variables(function, global_names, layer_attributes)
    if expanded(main) != calls_before:
        raise KerasFileError(
            "its code would not build the same model once its repeats are folded, so none is "
            "written. That is a gap in keras-file-editor."
        )
    return merged_into


def _names_in(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


def _helpers_for(used_names: set[str]) -> list[str]:
    """The definitions of the helpers among these names, and of the helpers that those call."""

    def helpers_among(names: set[str]) -> set[str]:
        return names & _DEFINITIONS.keys()

    def called_by(name: str) -> set[str]:
        return helpers_among(_names_in(_DEFINITIONS[name])) - {name}

    needed = set(inputs_first(helpers_among(used_names), called_by, key=str))
    return [code for name, code in _DEFINITIONS.items() if name in needed]


def _library_imports(used_names: set[str]) -> list[str]:
    lines = ["import keras"]
    if "np" in used_names:
        lines.append("import numpy as np")
    if modules := [name for name in ("layers", "ops") if name in used_names]:
        lines.append(f"from keras import {', '.join(modules)}")
    return lines


def _whole_module(body: str, program: Program, docstring: str) -> str:
    """The docstring, the imports, the constants and the helpers that `body` uses, then `body`."""
    user_modules = program.expressions.imports
    # A class of the user's may have the name of a helper, such as `LayerScale`.
    names_in_body = _names_in(body) - user_modules.keys()
    helpers = _helpers_for(names_in_body)
    library_imports = _library_imports(names_in_body.union(*map(_names_in, helpers)))
    user_imports = [f"from {module} import {name}" for name, module in sorted(user_modules.items())]
    constants = [f"{name} = {number.label}" for name, number in program.constants.items()]
    paragraphs = ["\n".join(lines) for lines in (library_imports, user_imports, constants) if lines]
    head = "\n\n".join([f'"""{docstring}"""', *paragraphs])
    return "\n\n\n".join([head, *helpers, body]) + "\n"


def source_code(
    model: Component,
    supplied: Mapping[str, Any],
    specs: dict[Value, Spec],
    classes: Mapping[Component, str],
    summary: str,
    attributes: Mapping[str, str],
) -> str:
    """The text of a Python module whose `build()` makes the model.

    This changes `model`: each of `classes` becomes a layer that has its weights where its
    generated class will store them.

    Args:
        supplied: The user's classes and functions, by the names that a config has for them.
        specs: The shape and the dtype of each tensor.
        classes: The nested models that are to be Layer classes, with the names of those.
        summary: For the module's docstring. It must hold nothing from the file.
        attributes: What the author's classes called their layers, by `holder's name/layer's name`.
    """
    if model.graph is None:
        raise KerasFileError(
            f"it is a model of the class {model.class_name}, whose code is not in the file."
        )
    has_masks = any(
        layer.class_name == "Masking" or layer.settings.get("mask_zero") for layer in model.walk()
    )
    # `specs` has each output of each call, so a layer's first call shows how many it gives.
    output_counts = Counter(value.layer for value in specs if value.call_number == 0)
    program = Program(model, supplied, output_counts, classes, attributes)
    merged_into = _improve(program, _RESERVED | set(program.expressions.imports))
    instances_by_class: dict[Function, dict[Component, list[Attribute]]] = {}
    for instance, (original_class, its_attributes) in program.instances.items():
        instances_by_class.setdefault(merged_into[original_class], {})[instance] = its_attributes
    for its_class, instances in instances_by_class.items():
        its_class.more_lines = shape_methods.methods_for(its_class, instances, specs)
    # `instances` has inner classes first, so their weights are placed before their holder's are.
    for instance, (original_class, its_attributes) in program.instances.items():
        own_classes.store_as_its_class_does(instance, merged_into[original_class], its_attributes)
    body = "\n\n\n".join(printing.definition(each, has_masks) for each in program.functions)
    title = f"The Keras code of `{as_identifier(model.name or 'model')}`."
    return _whole_module(body, program, f"{title}\n\n{summary}\n")
