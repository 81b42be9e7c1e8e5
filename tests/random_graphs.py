"""Seeded models that branch and merge, and the changes that people make to them.

A model is drawn as a list of `Line`s, each like one line of a Functional model's code.
"""

import dataclasses
import random

import keras
import numpy as np
from keras import layers as L
from keras import ops

STEPS = 3
ACTIVATIONS = [None, "relu", "tanh", "silu"]
WEIGHTED = ("dense", "conv", "batch_norm", "layer_norm", "gru", "head")
MERGES = ("add", "multiply", "subtract", "concat")


@dataclasses.dataclass
class Line:
    tag: str
    kind: str
    inputs: list
    width: int
    setting: object = None
    style: str = "plain"  # Or another way to write the same: `nested`, `apart` or `operator`.


def _setting(kind, draw):
    choices = {
        **dict.fromkeys(("dense", "conv", "head"), ACTIVATIONS),
        **dict.fromkeys(("batch_norm", "layer_norm"), (0.001, 0.5)),
        "activation": ACTIVATIONS[1:],
        "rescale": (0.5, 2.0),
        "gru": (False, True),
    }
    return draw.choice(choices.get(kind, [None]))


def _unary(kind, source, tag, draw, width=None):
    width = width or (draw.choice([4, 4, 6]) if kind in ("dense", "conv", "gru") else source.width)
    return Line(tag, kind, [source.tag], width, _setting(kind, draw))


def draw_model(draw):
    lines = [Line(f"in{i}", "input", [], 4) for i in range(draw.choice([1, 1, 2]))]
    for index in range(draw.randint(4, 9)):
        source, tag = draw.choice(lines[-3:]), f"n{index}"
        kind = draw.choice(["dense"] * 4 + [*WEIGHTED[1:-1], "activation", "rescale", *MERGES])
        others = [
            o for o in lines if o is not source and (kind == "concat" or o.width == source.width)
        ]
        if kind not in MERGES or not others:
            lines.append(_unary("dense" if kind in MERGES else kind, source, tag, draw))
            continue
        other = draw.choice(others)
        width = source.width + other.width if kind == "concat" else source.width
        lines.append(Line(tag, kind, [source.tag, other.tag], width))
    used = {tag for line in lines for tag in line.inputs}
    ends = [line for line in lines if line.tag not in used]
    if len(ends) > 1 and draw.random() < 0.6:
        ends = [Line("joined", "concat", [e.tag for e in ends], sum(e.width for e in ends))]
        lines += ends
    for end in ends:
        lines.append(Line(f"{end.tag}_flat", "flatten", [end.tag], end.width))
        lines.append(_unary("head", lines[-1], f"{end.tag}_head", draw, width=2))
    return lines


def _insert(lines, kind, draw):
    """A new line on one input of another."""
    place = draw.choice([i for i, line in enumerate(lines) if line.inputs and line.kind != "head"])
    slot = draw.randrange(len(lines[place].inputs))
    source = next(line for line in lines if line.tag == lines[place].inputs[slot])
    new = _unary(kind, source, f"new{len(lines)}", draw, width=source.width)
    lines[place].inputs[slot] = new.tag
    lines.insert(place, new)


def _pick(lines, kinds, draw):
    return draw.choice([line for line in lines if line.kind in kinds] or [Line("", "", [], 0)])


def _rewire(lines, draw):
    place = draw.choice([i for i, line in enumerate(lines) if line.inputs and line.kind != "head"])
    line, widths = lines[place], {each.tag: each.width for each in lines}
    earlier = [o for o in lines[:place] if o.kind not in ("flatten", "head")]
    old = line.inputs[0]
    still_used = sum(each.inputs.count(old) for each in lines) > 1
    if still_used:
        line.inputs[0] = draw.choice([o.tag for o in earlier if o.width == widths[old]])


def _reorder(lines, draw):
    """The same lines in another order that works. Inputs and outputs keep theirs."""
    done = [line for line in lines if line.kind == "input"]
    heads = [line for line in lines if line.kind == "head"]
    waiting = [line for line in lines if line.kind not in ("input", "head")]
    while waiting:
        made = {line.tag for line in done}
        done.append(draw.choice([line for line in waiting if made >= {*line.inputs}]))
        waiting.remove(done[-1])
    lines[:] = done + heads


def _restyle(lines, kinds, style, draw):
    _pick(lines, kinds, draw).style = style


def _change_setting(lines, draw):
    line = _pick(lines, (*WEIGHTED, "activation", "rescale"), draw)
    line.setting = _setting(line.kind, draw)


HARMLESS = {
    "dropout": lambda lines, draw: _insert(lines, "dropout", draw),
    "nest": lambda lines, draw: _restyle(lines, WEIGHTED, "nested", draw),
    "activation apart": lambda lines, draw: _restyle(lines, ("dense", "conv"), "apart", draw),
    "operator": lambda lines, draw: _restyle(lines, MERGES, "operator", draw),
    "add order": lambda lines, draw: _pick(lines, ("add", "multiply"), draw).inputs.reverse(),
    "line order": _reorder,
}
CHANGES = {
    **HARMLESS,
    "concat order": lambda lines, draw: _pick(lines, ("concat",), draw).inputs.reverse(),
    "flatten order": lambda lines, draw: _restyle(lines, ("flatten",), "apart", draw),
    "subtract order": lambda lines, draw: _pick(lines, ("subtract",), draw).inputs.reverse(),
    "setting": _change_setting,
    "rewire": _rewire,
    "rescale": lambda lines, draw: _insert(lines, draw.choice(["rescale", "activation"]), draw),
    "new layer": lambda lines, draw: _insert(lines, draw.choice(WEIGHTED[:-1]), draw),
}


def draw_change(seed, among=CHANGES):
    """(the lines before, the lines after, the names of the changes between them)"""
    draw = random.Random(seed)
    before = draw_model(draw)
    after = [dataclasses.replace(line, inputs=[*line.inputs]) for line in before]
    changes = draw.choices(list(among), k=draw.randint(1, 3))
    for change in changes:
        among[change](after, draw)
    return (before, after, changes) if seed % 2 else (after, before, changes)


def _layer(line):
    activation = None if line.style == "apart" else line.setting
    return {
        "dense": lambda: L.Dense(line.width, activation),
        "head": lambda: L.Dense(line.width, activation),
        "conv": lambda: L.Conv1D(line.width, 2, padding="same", activation=activation),
        "gru": lambda: L.GRU(
            line.width, return_sequences=True, go_backwards=line.setting, unroll=True
        ),
        "batch_norm": lambda: L.BatchNormalization(epsilon=line.setting),
        "layer_norm": lambda: L.LayerNormalization(epsilon=line.setting),
        "activation": lambda: L.Activation(line.setting),
        "rescale": lambda: L.Rescaling(line.setting),
        "dropout": lambda: L.Dropout(0.5),
        "flatten": L.Flatten,
        "add": L.Add,
        "multiply": L.Multiply,
        "subtract": L.Subtract,
        "concat": L.Concatenate,
    }[line.kind]()


def _apply(line, layer, given):
    if line.kind in MERGES and line.style == "operator":
        if line.kind == "concat":
            return ops.concatenate(given, axis=-1)
        return getattr(ops, line.kind)(*given)
    if line.kind in MERGES:
        return layer(given)
    (x,) = given
    if line.style == "nested":
        inner = keras.Input(x.shape[1:])
        return (keras.Sequential([layer]) if line.width == 4 else keras.Model(inner, layer(inner)))(
            x
        )
    if line.style == "apart" and line.kind == "flatten":
        return layer(L.Permute((2, 1))(x))
    return L.Activation(line.setting)(layer(x)) if line.style == "apart" else layer(x)


def build(lines, seed):
    """The model with random weights, and its layers by tag. No layer is given a name."""
    tensors, layers = {}, {}
    for line in lines:
        if line.kind == "input":
            tensors[line.tag] = keras.Input((STEPS, line.width))
        else:
            layers[line.tag] = _layer(line)
            tensors[line.tag] = _apply(line, layers[line.tag], [tensors[t] for t in line.inputs])
    ends = (
        [tensors[each.tag] for each in lines if each.kind == kind] for kind in ("input", "head")
    )
    model = keras.Model(*(each if len(each) > 1 else each[0] for each in ends))
    values = np.random.default_rng(seed)
    for weight in model.weights:
        low = 0.5 if weight.name in ("gamma", "moving_variance") else -0.5
        weight.assign(values.uniform(low, low + 1, weight.shape).astype("float32"))
    return model, layers


def predictions(model):
    values = np.random.default_rng(0)
    inputs = [values.normal(size=(2, *x.shape[1:])).astype("float32") for x in model.inputs]
    outputs = model(inputs if len(inputs) > 1 else inputs[0])
    return np.stack([ops.convert_to_numpy(y) for y in keras.tree.flatten(outputs)])
