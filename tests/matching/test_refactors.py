"""Random refactors. A repair may be refused, but never leaves values in the wrong layer."""

import collections
import random

import keras
import numpy as np
import pytest
from keras import layers as L
from models import chain, changes_the_model, opened, subclassed

from keras_file_editor import RepairError

EVERYTHING = ("drop", "initialize", "resize", "cast")


class Block(L.Layer):
    def __init__(self, hidden, **options):
        super().__init__(**options)
        self.up, self.norm, self.down = L.Dense(hidden), L.LayerNormalization(), L.Dense(4)

    def build(self, shape):
        self.call(keras.KerasTensor(shape))

    def call(self, x):
        return self.down(self.norm(self.up(x)))


class RenamedBlock(Block):
    pass


class Projection(L.Dense):
    pass


def make_layer(spec):
    name, variant = spec["name"], spec.get("variant")
    return {
        "dense": lambda: (Projection if variant else L.Dense)(4, name=name),
        "biased": lambda: L.Dense(4, use_bias=not variant, name=name),
        "batch": lambda: L.BatchNormalization(name=name),
        "prelu": lambda: L.PReLU(name=name),
        "block": lambda: (RenamedBlock if variant else Block)(spec["hidden"], name=name),
    }[spec["kind"]]()


def make_model(specs, style, wrapped, head, seed):
    tagged = {spec["tag"]: make_layer(spec) for spec in specs} | {"head": L.Dense(head)}
    layers = list(tagged.values())
    if wrapped:
        layers[slice(*wrapped)] = [keras.Sequential(layers[slice(*wrapped)])]
    if style == "list":
        return subclassed(layers, seed, body=layers[:-1], fc=layers[-1]), tagged
    return chain((4,), *layers, seed=seed), tagged


def draw_refactor(seed):
    """Leaves out what no evidence could show: an unnamed layer giving way to a look-alike."""
    draw, tags = random.Random(seed), iter(range(99))

    def spec():
        tag, kind = next(tags), draw.choice(["dense", "biased", "batch", "prelu", "block"])
        name = f"part{tag}" if draw.random() < 0.5 else None
        return {"tag": tag, "kind": kind, "name": name, "hidden": draw.choice([3, 5])}

    old = [spec() for _ in range(draw.randint(2, 5))]
    new, change = [dict(each) for each in old], draw.choice(["insert", "remove", "swap", "vary"])
    if change == "insert":
        for _ in range(draw.randint(1, 2)):
            new.insert(draw.randint(0, len(new)), spec())
        for each in new:
            if each["name"] and draw.random() < 0.3:
                each["hidden"] = 8 - each["hidden"]  # So that a neighbour may fit it better.
    elif change == "remove":
        del new[draw.randrange(len(new))]
    elif change == "swap" and len(named := [i for i, s in enumerate(new) if s["name"]]) > 1:
        first, second = draw.sample(named, 2)
        new[first], new[second] = new[second], new[first]
    else:
        kind = draw.choice(new)["kind"]
        new = [{**each, "variant": each["kind"] == kind} for each in new]

    def dress(specs, head):
        start = draw.randrange(len(specs))
        wrapped = (start, draw.randint(start + 1, len(specs))) if draw.random() < 0.3 else None
        return specs, draw.choice(["functional", "functional", "list"]), wrapped, head

    before, after = dress(old, 7), dress(new, draw.choice([7, 7, 9]))
    return before, after, "m.keras" if seed % 2 else "m.weights.h5"


def values(tagged):
    return {
        (tag, owner, weight.name): np.array(weight)
        for tag, layer in tagged.items()
        for owner, inner in enumerate(layer._flatten_layers())
        for weight in inner._trainable_variables + inner._non_trainable_variables
    }


def outcome(seed):
    before, after, name = draw_refactor(seed)
    (old, old_layers), (new, new_layers) = make_model(*before, 0), make_model(*after, 1)
    saved, wanted = values(old_layers), values(new_layers)
    editor = opened(old, name)
    try:
        editor.repair(new, allow=EVERYTHING)
    except RepairError as error:
        for hints in error.hints:  # What it offers must settle it.
            editor.plan_repair(new, hints=hints)
        return "refused"
    editor.save("fixed.weights.h5")
    new.load_weights("fixed.weights.h5")
    for key, value in values(new_layers).items():
        if key in saved:
            corner = tuple(map(slice, np.minimum(value.shape, saved[key].shape)))
            wanted[key][corner] = saved[key][corner]
        if not np.array_equal(value, wanted[key]):
            return f"wrong: seed {seed}, {key}"
    return "right"


@changes_the_model
@pytest.mark.sweep
def test_no_repair_is_wrong(request):
    tally = collections.Counter(map(outcome, range(request.config.getoption("--refactors"))))
    print(dict(tally))
    assert tally.keys() == {"right", "refused"}
    assert tally["right"] > 3 * tally["refused"]
