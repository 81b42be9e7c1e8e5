"""The rules for one serialized object: its class and its arguments."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..model import config_tree, layer_facts
from ..model.config_tree import Entry
from ..runtime import built_ins
from .context import Context, Note, built_in, refusal

_RENAMED_CLASSES = {
    "OrthogonalInitializer": "Orthogonal",
    "BatchNormalizationV1": "BatchNormalization",
    "BatchNormalizationV2": "BatchNormalization",
    "SyncBatchNormalization": "BatchNormalization",
}
_GONE = (
    "LocallyConnected",
    "RandomHeight",
    "RandomWidth",
    "DenseFeatures",
    "RadialConstraint",
    "Deconvolution2D",
    "Highway",
    "MaxoutDense",
    "ParametricSoftplus",
    "SReLU",
)
_APPLICATION_LAYERS: dict[str, tuple[str, str, set[str]]] = {
    "LayerScale": ("convnext", "convnext_", {"init_values", "projection_dim"}),
    "StochasticDepth": ("convnext", "convnext_", {"drop_path_rate"}),
    "CustomScaleLayer": ("inception_resnet_v2", "custom_scale_layer", {"scale"}),
}
_ANY = object()
# The values at which an argument does nothing, so that a Keras without it computes the same.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(
        ("time_major", "dynamic", "sparse", "ragged", "optional", "renorm"), (False, None)
    ),
    **dict.fromkeys(
        ("use_gate", "antialias", "rms_scaling", "synchronized", "invert"), (False, None)
    ),
    **dict.fromkeys(
        ("pad_to_aspect_ratio", "flash_attention", "enable_caching_device"), (False, None)
    ),
    **dict.fromkeys(("noise_shape", "quantization_config", "input_axes", "output_axes"), (None,)),
    **dict.fromkeys(("output_padding", "sliding_window", "salt", "lora_alpha", "seed"), (None,)),
    **dict.fromkeys(
        ("virtual_batch_size", "adjustment", "type_spec", "activity_regularizer"), (None,)
    ),
    **dict.fromkeys(("kernel_regularizer", "kernel_constraint", "axis"), (None,)),
    "groups": (1,),
    "oov_method": ("floormod",),
    "causal": (False,),
    # These describe the input, pick among equal implementations, or belong to what is off.
    **dict.fromkeys(
        ("query_shape", "key_shape", "value_shape", "input_length", "input_dtype"), _ANY
    ),
    **dict.fromkeys(("batch_input_shape", "implementation", "fused", "kernel_initializer"), _ANY),
    **dict.fromkeys(("renorm_clipping", "renorm_momentum", "trainable", "autocast", "dtype"), _ANY),
}
_ACTIVATION_ALIASES = {
    "softmax_v2": "softmax",
    "swish_f32": "silu",
    "log_softmax_v2": "log_softmax",
}


def renamed_class(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    old = entry["class_name"]
    if old in context.custom:
        return
    if config_tree.is_model(entry) and old in layer_facts.MODELS:
        new, module = (
            ("Sequential", "keras")
            if old == "Sequential"
            else ("Functional", "keras.src.models.functional")
        )
    else:
        new = _RENAMED_CLASSES.get(
            old, old.removeprefix("Custom>") if "learning_rate" in options else old
        )
        held = entry.get("module", "keras.")
        is_keras = isinstance(held, str) and held.split(".")[0] in (
            "keras",
            "tf_keras",
            "tensorflow",
        )
        if not is_keras or str(held).startswith("keras.src.ops"):
            return
        module = built_ins.module_of(new) or ""
        if new == old and held in ("keras.losses", "keras.metrics", "keras.initializers", "keras"):
            return
    if not module:
        if "module" not in entry:
            entry.update(module=None, registered_name=old)
        return
    had_module = entry.get("module", module)
    entry.update(
        class_name=new, module=module, registered_name=new if new == "Functional" else None
    )
    if new != old and old != "Model":
        yield Note(f"The class {old} is {new} now.")
    elif had_module != module:
        yield Note(f"{new} has moved from {had_module} to {module}.")


def application_layer(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    """The private layers of `keras.applications`, known by their class, name and arguments."""
    kind = entry["class_name"].removeprefix("Custom>")
    module, in_name, arguments = _APPLICATION_LAYERS.get(kind, ("", "", set()))
    is_same = options.keys() - {"name", "trainable", "dtype"} == arguments
    if module and is_same and in_name in options.get("name", "") and kind not in context.custom:
        entry.update(
            class_name=kind, module=f"keras.src.applications.{module}", registered_name=kind
        )
        yield Note(f"{kind} is private to keras.applications, and must be named with its module.")


def removed_class(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    kind = entry["class_name"]
    if kind == "ThresholdedReLU" and kind not in context.custom:
        options["threshold"] = options.pop("theta", 1.0)
        entry.update(built_in("ReLU", **options))
        yield Note("ThresholdedReLU is ReLU with a threshold now.")
    elif kind == "RandomCrop" and context.is_before(entry, 3) and kind not in context.custom:
        yield refusal(
            "Keras 2's RandomCrop resized its input outside training, and Keras 3's does not."
        )
    elif kind.startswith(_GONE) and kind not in context.custom:
        yield refusal(f"Keras 3 has no {kind}.")


def cudnn_layer(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    """Its weights are known by the length of their bias, and converted when they are unfolded."""
    old = entry["class_name"]
    if old in ("CuDNNLSTM", "CuDNNGRU") and old not in context.custom:
        options.update(activation="tanh", recurrent_activation="sigmoid")
        options.update({"reset_after": True} if old == "CuDNNGRU" else {})
        entry["class_name"] = old.removeprefix("CuDNN")
        yield Note(f"{old} is {entry['class_name']} now, with another layout of its weights.")


def bytecode(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    if entry["class_name"] != "Lambda":
        return
    function = options.get("function")
    is_named = isinstance(function, dict) and function.get("class_name") != "__lambda__"
    if not is_named and not (isinstance(function, str) and function in context.custom):
        yield refusal(
            "It is a Lambda saved as Python bytecode or by a bare name, and code from a "
            "file is never run."
        )
    elif context.is_before(entry, 3):
        for key in ("function_type", "module", "output_shape_type", "output_shape_module"):
            options.pop(key, None)


def dtype_policy(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    policy = options.get("dtype")
    if config_tree.is_entry(policy) and policy and policy["class_name"] in ("Policy", "PolicyV1"):
        options["dtype"] = config_tree.name_of(policy)
        yield Note("Keras 2's Policy class is gone; its name says the same.")


def renamed_argument(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    renames = {
        "LeakyReLU": ("alpha", "negative_slope"),
        "InputLayer": ("batch_input_shape", "batch_shape"),
    }
    old, new = renames.get(entry["class_name"], ("", ""))
    if old in options:
        options[new] = options.pop(old)
    for key in ("activation", "recurrent_activation"):
        value = options.get(key)
        if (
            isinstance(value, dict)
            and value.get("class_name") == "function"
            and context.is_before(entry, 3)
        ):
            is_keras = str(value.get("module")).split(".")[0] in ("builtins", "keras", "tensorflow")
            value = options[key] = value["config"] if is_keras else value
        if isinstance(value, str) and value in _ACTIVATION_ALIASES:
            options[key] = _ACTIVATION_ALIASES[value]
            yield Note(f"The activation {value} is {options[key]} now.")


def removed_argument(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    accepted = context.accepted(entry)
    if accepted is None:
        if context.is_before(entry, 3) and not config_tree.is_model(entry):
            options.pop("batch_input_shape", None)
        return
    for key in [key for key in options if key not in accepted and key in _NEUTRAL]:
        if key == "dtype" and entry.get("module") == "keras.layers":
            continue
        is_unscaled = key == "lora_alpha" and options[key] == options.get("lora_rank")
        if _NEUTRAL[key] is _ANY or options[key] in _NEUTRAL[key] or is_unscaled:
            del options[key]
            yield Note(f"{entry['class_name']} no longer takes `{key}`, which does nothing here.")
        else:
            version = built_ins.version()
            yield refusal(
                f"It has {key}={options[key]!r}, which Keras {version} lacks, and which "
                f"changes the result."
            )


def axis_list(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    axis = options.get("axis")
    if not isinstance(axis, list):
        return
    if entry["class_name"] == "BatchNormalization":
        if len(axis) > 1:
            yield refusal("Keras 3's BatchNormalization takes one axis only.")
        else:
            options["axis"] = axis[0]
            yield Note("BatchNormalization takes `axis` as a number, not a list.")
    elif len(axis) > 1 and context.is_legacy:
        yield Note(
            f"Keras 3 ignores axis={axis} in a legacy file and uses the last axis.", "silent"
        )


def changed_default(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    if (
        entry["class_name"] in ("GRU", "GRUCell")
        and "reset_after" not in options
        and context.is_before(entry, 3)
    ):
        options["reset_after"] = False
        yield Note("`reset_after` was False when this was saved; it defaults to True now.")
    gated = (
        entry["class_name"].removesuffix("Cell") in ("LSTM", "GRU")
        or "ConvLSTM" in entry["class_name"]
    )
    if gated and "recurrent_activation" not in options and context.is_before(entry, 2, 3):
        options["recurrent_activation"] = "hard_sigmoid"
        yield Note(
            "`recurrent_activation` defaulted to hard_sigmoid when this was saved.", "silent"
        )


def stale_build_config(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    """Keras 2 recorded only the first input's shape. A layer in a graph is built by its call."""
    if context.is_before(entry, 3):
        for layer in config_tree.layers_of(entry):
            for held in config_tree.entries(layer):
                if held.pop("build_config", None) and held["class_name"] in layer_facts.ATTENTION:
                    yield Note("Keras 2's build shapes for attention do not fit Keras 3.")
