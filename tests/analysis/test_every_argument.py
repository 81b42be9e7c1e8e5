"""Each argument of each built-in layer is changed in turn, and both models are run.

If their outputs differ, a strict `compare` must fail. If the argument can never matter, it must
pass. `pytest --arguments 0` tries them all; by default a seeded sample is tried.
"""

import collections
import functools
import random
import warnings

import keras
import layer_examples as examples
import numpy as np
import pytest
from keras import layers as L
from models import opened, randomize

PLACES = ("top", "nested", "wrapped", "training")
NEVER_MATTER = (
    *examples.SET_UP,
    *("name", "momentum", "renorm_momentum", "synchronized", "unit_forget_bias", "unroll"),
    *("use_cudnn", "flash_attention", "lora_rank", "lora_alpha", "l1", "l2", "weights"),
)
ONLY_MATTER_IN_TRAINING = ("trainable", "seed", "dropout", "recurrent_dropout", "rate", "stddev")


def can_never_matter(argument, place):
    if place != "training" and argument in ONLY_MATTER_IN_TRAINING:
        return True
    return argument in NEVER_MATTER or argument.endswith(tuple(examples.SET_UP))


def model_with(kind, place, settings=None, keywords=None):
    example = examples.example_of(kind)
    given = example.settings | (settings or {})
    layer = kind(**{key: value() if callable(value) else value for key, value in given.items()})
    if kind.__name__ in examples.CELLS:
        layer = L.RNN(layer)

    def call(inputs):
        named = {k: v(inputs[0]) if callable(v) else v for k, v in (keywords or {}).items()}
        named |= {"training": True} if place == "training" else {}
        if "value" in examples.named_parameters(layer.call):
            return layer(*inputs, **named)
        return layer(inputs if inputs[1:] else inputs[0], **named)

    def as_model(function, shapes):
        inputs = [keras.Input(shape, batch_size=3, dtype=example.dtype) for shape in shapes]
        return keras.Model(inputs if inputs[1:] else inputs[0], function(inputs))

    if place == "wrapped":
        (shape,) = example.shapes
        wrapper = L.TimeDistributed(as_model(call, [shape]) if keywords is not None else layer)
        return as_model(lambda inputs: wrapper(inputs[0]), [(2, *shape)])
    model = as_model(call, example.shapes)
    if place == "nested":
        return as_model(lambda inputs: model(inputs if inputs[1:] else inputs[0]), example.shapes)
    return model


def outputs_of(model):
    draw, feed = np.random.default_rng(0), []
    for tensor in model.inputs:
        shape = (3, *tensor.shape[1:])
        if tensor.dtype == "string":
            feed.append(
                keras.ops.convert_to_tensor(draw.choice(["a", "B c!", "d"], shape).tolist())
            )
        elif tensor.dtype == "int32":
            feed.append(draw.integers(0, 4, shape).astype("int32"))
        else:
            feed.append(draw.normal(size=shape).astype("float32"))
    outputs = model(feed if feed[1:] else feed[0], training=False)
    return [np.asarray(each).astype("float64") for each in keras.tree.flatten(outputs)]


def try_to(function, *arguments):
    """None where Keras cannot build or run such a model."""
    try:
        return function(*arguments)
    except Exception:
        return None


def changed_model(kind, place, argument, is_of_call):
    """The first variant that Keras can build and run."""
    if is_of_call:
        tensor = examples.TENSOR_ARGUMENTS.get(argument)
        changes = [(None, {argument: tensor or True})]
    else:
        parameter = examples.named_parameters(kind.__init__).get(argument)
        default = parameter.default if parameter else {"trainable": True}.get(argument)
        now = examples.example_of(kind).settings.get(argument, default)
        values = examples.other_values(kind, argument)
        changes = [({argument: value}, None) for value in values if repr(value) != repr(now)]
    for change in changes:
        make = functools.partial(model_with, kind, place, *change)
        if try_to(lambda make=make: outputs_of(make())) is not None:
            return make()
    return None


@functools.lru_cache(1)
def saved_model(kind, place, is_of_call):
    """(an editor, what the file predicts) for the layer's example."""
    editor = opened(randomize(model_with(kind, place, None, {} if is_of_call else None)))
    return editor, outputs_of(keras.saving.load_model("m.keras"))


def outcome(kind, place, argument, is_of_call):
    saved = try_to(saved_model, kind, place, is_of_call)
    new = saved and changed_model(kind, place, argument, is_of_call)
    if new is None:
        return "Keras cannot run it"
    editor, expected = saved
    fits = editor.compare(new, strict=True).ok
    got = try_to(lambda: new.load_weights("m.keras") or outputs_of(new))
    is_same = got is not None and [a.shape for a in got] == [b.shape for b in expected]
    is_same = is_same and all(np.allclose(*pair, 1e-4, 1e-5, True) for pair in zip(got, expected))
    if fits and not is_same:
        return "MISSED"
    if not fits and is_same and can_never_matter(argument, place):
        return "FALSE ALARM"
    return "fits" if fits else "reported"


def all_cases():
    return [
        (kind, place, argument, is_of_call)
        for kind in examples.layer_classes().values()
        for place in PLACES
        for is_of_call, listed in enumerate(
            [examples.constructor_arguments, examples.call_arguments]
        )
        for argument in listed(kind)
    ]


def test_every_argument_has_been_judged():
    for kind in examples.layer_classes().values():
        examples.example_of(kind)
        for argument in examples.constructor_arguments(kind):
            examples.other_values(kind, argument)
        for argument in examples.call_arguments(kind):
            assert argument in examples.TENSOR_ARGUMENTS or argument in examples.OTHER_VALUES


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.sweep
def test_a_change_is_reported_if_it_changes_the_outputs(request, half):
    cases, count = all_cases(), request.config.getoption("--arguments")
    if count:
        cases = random.Random(0).sample(cases, count)
    saved_model.cache_clear()
    found = collections.defaultdict(list)
    for kind, place, argument, is_of_call in cases:
        if PLACES.index(place) % 2 == half:
            with warnings.catch_warnings(action="ignore"):
                result = outcome(kind, place, argument, is_of_call)
            found[result].append(f"{kind.__name__}.{argument} ({place})")
    print("TALLY", {result: len(listed) for result, listed in found.items()})
    assert (found["MISSED"], found["FALSE ALARM"]) == ([], [])
    assert found["fits"] and found["reported"]
