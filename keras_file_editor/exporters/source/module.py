"""A model as a Python module whose `build()` makes it, written as a person would write it."""

from __future__ import annotations

import ast
import builtins
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ...base.errors import KerasFileError
from ...model.graph import Component, Value
from ...runtime.keras_internals import import_keras
from ...runtime.shapes import Spec
from . import classes as own_classes
from . import folding, loops, naming, printing, shape_methods, sizes
from .expanding import expanded
from .from_graph import Program
from .helpers import HELPERS, PRIVATE_CLASSES
from .layout import as_identifier
from .tree import Function

_DEFINITIONS = HELPERS | PRIVATE_CLASSES
_RESERVED = {
    *("keras", "layers", "ops", "np", "self", "kwargs", "training", "EPSILON", "MOMENTUM"),
    *(*_DEFINITIONS, *dir(builtins)),
}


def _improved(program: Program, reserved: set[str]) -> dict[Function, Function]:
    """Returns what stands for each of the program's first functions now."""
    main = program.functions[-1]
    wanted = expanded(main)
    kept = folding.merge_equal_models(program.functions)
    folding.fold_blocks(program.functions)
    folding.share_long_settings(program.functions)
    program.functions = folding.in_order_of_use(main)
    sizes.make_sizes_arguments(program.functions)
    program.constants = sizes.name_shared_numbers(program.functions)
    reserved = naming.name_functions(program.functions, reserved)
    of_every_layer = set(dir(import_keras().layers.Identity(name="identity")))
    for function in program.functions:
        loops.roll(function)
        naming.join_expressions(function)
        naming.name_variables(function, reserved, of_every_layer)
    if expanded(main) != wanted:
        raise KerasFileError(
            "its code would not build the same model once its repeats are folded, so none is "
            "written. That is a gap in keras-file-editor."
        )
    return kept


def _names_in(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


def _with_its_head(body: str, program: Program, summary: str) -> str:
    """Put the docstring, the imports, the constants and the helpers that it uses before it."""
    own_imports = program.expressions.imports
    used = _names_in(body) - own_imports.keys()
    used |= {name for each in used & _DEFINITIONS.keys() for name in _names_in(_DEFINITIONS[each])}
    definitions = [code for name, code in _DEFINITIONS.items() if name in used]
    used = used.union(*map(_names_in, definitions))
    modules = [name for name in ("layers", "ops") if name in used]
    imports = ["import keras"]
    imports += ["import numpy as np"] if "np" in used else []
    imports += [f"from keras import {', '.join(modules)}"] if modules else []
    own = [f"from {home} import {name}" for name, home in sorted(own_imports.items())]
    constants = [f"{name} = {number.label}" for name, number in program.constants.items()]
    head = [f'"""{summary}"""', *("\n".join(lines) for lines in (imports, own, constants) if lines)]
    return "\n\n\n".join(["\n\n".join(head), *definitions, body]) + "\n"


def source_code(
    model: Component,
    supplied: Mapping[str, Any],
    specs: dict[Value, Spec],
    classes: Mapping[Component, str],
    summary: str,
    attributes: Mapping[str, str],
) -> str:
    """Each of `classes` is changed into a layer that has its weights where its class will.

    Args:
        specs: The shape and the dtype of each tensor.
        classes: The nested models that are to be Layer classes, with the names of those.
        summary: For the module's docstring. It must hold nothing from the file.
        attributes: What the author's classes called their layers, by `holder's name/layer's name`.
    """
    if model.graph is None:
        raise KerasFileError(
            f"it is a model of the class {model.class_name}, whose code is not in the file."
        )
    settings = [(each.class_name, each.settings) for each in model.walk()]
    has_masks = any(kind == "Masking" or each.get("mask_zero") for kind, each in settings)
    output_counts = Counter(value.layer for value in specs if value.call_number == 0)
    program = Program(model, supplied, output_counts, classes, attributes)
    kept = _improved(program, _RESERVED | set(program.expressions.imports))
    for instance, (function, held) in program.instances.items():
        kept[function].more_lines = shape_methods.methods_for(instance, kept[function], held, specs)
        own_classes.store_as_its_class_does(instance, kept[function], held)
    body = "\n\n\n".join(printing.definition(each, has_masks) for each in program.functions)
    title = f"The Keras code of `{as_identifier(model.name or 'model')}`."
    return _with_its_head(body, program, f"{title}\n\n{summary}\n")
