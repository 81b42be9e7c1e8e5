"""Building the model that a file's config describes, safely and without allocating it."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import random
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..base.errors import KerasFileError
from ..model import layer_facts
from ..model.entries import entries
from . import built_ins
from .keras_errors import innermost
from .keras_internals import import_keras, private, without_tensorflow
from .screening import UnbuildableError, require_safe, unknown_names_error

_UNKNOWN = re.compile(r"(?:Could not locate \w+|Unknown (?:layer|object|\w+ function):) '([^']+)'")


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Keep automatic names, random seeds and the list of deferred variables as they were."""
    get = private("backend.common.global_state.get_global_attribute")
    put = private("backend.common.global_state.set_global_attribute")
    keys = ("uninitialized_variables", "object_name_uids")
    before, seeds = {key: get(key) for key in keys}, random.getstate()
    put(keys[0], [])
    put(keys[1], copy.copy(before[keys[1]]))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(seeds)
        for key, value in before.items():
            put(key, value)


@contextlib.contextmanager
def _without_endless_retries() -> Iterator[None]:
    """Older Keras retries for ever a node whose input never comes."""
    original = private("models.functional.deserialize_node")
    module, waiting = sys.modules[original.__module__], Counter[int]()

    def bounded(node: Any, *arguments: Any, **keywords: Any) -> Any:
        waiting[id(node)] += 1
        if waiting[id(node)] > 2:
            raise ValueError("a layer takes its input from a call that is never made")
        result = original(node, *arguments, **keywords)
        waiting.clear()
        return result

    setattr(module, original.__name__, bounded)
    try:
        yield
    finally:
        setattr(module, original.__name__, original)


def deferring() -> Any:
    return import_keras().StatelessScope(initialize_variables=False)


def deserialize(config: dict[str, Any], custom: dict[str, Any]) -> Any:
    keras = import_keras()
    sharing = private("saving.serialization_lib.ObjectSharingScope")
    # The scope also overrides `keras.config.enable_unsafe_deserialization()`.
    with sharing(), private("saving.serialization_lib.SafeModeScope")(True):
        # Bidirectional copies its layer by serializing it. In this scope Keras would note each
        # part's `id`, and take a later object at the same address for the same one.
        put = private("backend.common.global_state.set_global_attribute")
        put("shared_objects/id_to_config_map", None)
        fresh = json.loads(json.dumps(config))  # Keras consumes what it is given.
        return keras.saving.deserialize_keras_object(fresh, custom, safe_mode=True)


def _deserialize_legacy(config: dict[str, Any], settings: Any, custom: dict[str, Any]) -> Any:
    """As `load_model` does for a legacy file."""
    decode = private("legacy.saving.json_utils.decode")
    scope = private("legacy.saving.saving_options.keras_option_scope")
    with scope(use_legacy_config=True), private("saving.serialization_lib.SafeModeScope")(True):
        with deferring():
            model = private("legacy.saving.saving_utils.model_from_config")(
                decode(json.dumps(config)), custom
            )
        if settings:
            arguments = private("legacy.saving.saving_utils.compile_args_from_training_config")
            model.compile(**arguments(decode(json.dumps(settings)), custom))
    return model


def _place_slots_anywhere(optimizer: Any) -> None:
    """On TensorFlow, slots go by their weight's device and id. A deferred weight has neither."""
    base = private("optimizers.base_optimizer.BaseOptimizer")
    for each in filter(None, (optimizer, getattr(optimizer, "inner_optimizer", None))):
        for method in "add_variable_from_reference", "_var_key":
            object.__setattr__(each, method, functools.partial(getattr(base, method), each))


def _compile(model: Any, settings: dict[str, Any], custom: dict[str, Any]) -> None:
    if type(model).compile is not import_keras().Model.compile:
        return  # Nor does `load_model` compile it.
    model.compile(**deserialize(settings, custom))
    if model.built and getattr(model, "optimizer", None) is not None:
        try:
            _place_slots_anywhere(model.optimizer)
            with deferring():
                model.optimizer.build(model.trainable_variables)
        except ValueError:  # Nadam makes a variable from a value, which cannot be deferred.
            model.compile(**deserialize(settings, custom))
            _place_slots_anywhere(model.optimizer)
            model.optimizer.build(model.trainable_variables)


def build_model(
    config: dict[str, Any],
    custom_objects: Mapping[str, Any] | None,
    legacy: dict[str, Any] | None = None,
    *,
    allocate: bool = False,
) -> Any:
    """The model that `load_model` would make. Unless `allocate`, its variables have no values.

    `legacy` is given for a legacy file: its training config, or an empty dict.
    """
    custom = dict(custom_objects or {})
    require_safe([config, legacy], custom)
    with without_tensorflow() as is_hidden:
        try:
            return _build(config, custom, legacy, allocate)
        except UnbuildableError:
            if not is_hidden:
                raise
    return _build(config, custom, legacy, allocate)


def _build(
    config: dict[str, Any], custom: dict[str, Any], legacy: dict[str, Any] | None, allocate: bool
) -> Any:
    keras = import_keras()
    bare = json.loads(json.dumps(config))
    settings = bare.get("compile_config")
    for entry in entries(bare):
        entry.pop("compile_config", None)  # Compiling makes variables that cannot be deferred.
    try:
        with leaving_no_trace(), _without_endless_retries():
            if legacy is not None:
                return _deserialize_legacy(bare, legacy, custom)
            try:
                with contextlib.nullcontext() if allocate else deferring():
                    model = deserialize(bare, custom)
            except (ValueError, TypeError) as error:
                if "stateless scope" not in str(error):
                    raise
                model = deserialize(bare, custom)
            if not isinstance(model, keras.Layer):
                raise TypeError("it does not describe a model.")
            if settings and not allocate:
                _compile(model, settings, custom)
    except KerasFileError:
        raise
    except ImportError as error:
        raise UnbuildableError(
            f"The model needs a package, such as keras_hub or tensorflow, that is missing "
            f"or does not work with Keras {keras.__version__}: {error}",
            "class",
        ) from None
    except Exception as error:  # A config can make Keras raise anything.
        # A legacy wrapper's layer is "unknown" to Keras even if it is built in.
        found = _UNKNOWN.search(str(error))
        if found and not (built_ins.module_of(found[1]) or found[1] in layer_facts.MODELS):
            raise unknown_names_error({found[1]: None}) from None
        reason = innermost(error) or type(error).__name__
        raise UnbuildableError(
            f"Keras {keras.__version__} cannot build the config: {reason}"
        ) from None
    return model


def custom_classes_of(model: Any) -> dict[str, Any]:
    """The classes of a model's layers that are not Keras's own, as `custom_objects`."""
    classes = {type(layer) for layer in model._flatten_layers()}
    return {kind.__name__: kind for kind in classes if not kind.__module__.startswith("keras.")}


def require_compilable(settings: Any, custom_objects: Mapping[str, Any]) -> None:
    """Raise unless Keras can make the optimizer, losses and metrics of these compile settings."""
    if not settings:
        return
    require_safe(settings, custom_objects)
    try:
        with leaving_no_trace():
            deserialize(settings, dict(custom_objects))
    except Exception as error:  # A config can make Keras raise anything.
        raise UnbuildableError(f"Keras cannot build the settings: {innermost(error)}") from None


def without_drawing() -> contextlib.AbstractContextManager[Any]:
    """Inside, random initializers give zeros. That is for a model whose weights are then loaded.

    JAX would compile a generator for each shape, which takes most of a ResNet's time and memory.
    """
    from unittest import mock

    def zeros(shape: Any, *arguments: Any, dtype: Any = None, **keywords: Any) -> Any:
        return import_keras().ops.convert_to_tensor(np.zeros(shape, "float32"), dtype)

    draws = private("backend.random")
    return mock.patch.multiple(draws, uniform=zeros, normal=zeros, truncated_normal=zeros)
