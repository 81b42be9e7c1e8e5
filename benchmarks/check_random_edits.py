"""Make a random edit to each of many random models, and make the same change in live Keras.

    python benchmarks/check_random_edits.py COUNT [FIRST_SEED] [--source-only]

An edit must be refused, or give a file that stock Keras loads and that predicts what live Keras
does. The source of each model must build an equal one. It fails if any result is wrong.
"""

import contextlib
import io
import json
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "tensorflow")  # Only that backend takes text.

import keras
import numpy as np
from check_random_models import NO_KERNEL
from generator.graphs import Graphs
from read_models import predict

from keras_file_editor import KerasFileEditor, KerasFileError

L = keras.layers


class NoOracleError(Exception):
    """Live Keras cannot make the change. A built ConvLSTM, for one, takes no other size."""


def has_graph(layer):
    return isinstance(layer, keras.Model)


def calls_of(model):
    """The layer or operation of each call, at any depth."""
    if isinstance(model, keras.Sequential):
        called = model.layers
    else:
        nodes = (node for level in model._nodes_by_depth.values() for node in level)
        called = [node.operation for node in nodes if not node.is_input]
    for layer in called:
        yield layer
        if has_graph(layer):
            yield from calls_of(layer)


def run(model, inputs, stand_ins):
    """Call each layer of the model in turn, or what `stand_ins` has in its place."""

    def function_for(layer):
        def call(*arguments, **keywords):
            if has_graph(layer):
                return run(layer, arguments[0], stand_ins)
            if getattr(layer, "_call_has_training_arg", False) and not keywords.get("training"):
                keywords["training"] = False
            return layer(*arguments, **keywords)

        return stand_ins[layer](call) if layer in stand_ins else call

    if isinstance(model, keras.Sequential):
        for layer in model.layers:
            inputs = function_for(layer)(inputs)
        return inputs
    given = zip(keras.tree.flatten(inputs), model.inputs, strict=True)
    tensors = [x if x.dtype == spec.dtype else as_tensor(x, spec.dtype) for x, spec in given]
    return model._run_through_graph(tensors, function_for)


def as_tensor(values, dtype):
    return keras.ops.convert_to_tensor(values, dtype=dtype)


def live(model, data, stand_ins=None):
    inputs = [as_tensor(x, spec.dtype) for x, spec in zip(data, model.inputs)]
    outputs = run(model, inputs if inputs[1:] else inputs[0], stand_ins or {})
    return [np.array(y) for y in keras.tree.flatten(outputs)]


class Edits:
    """Each method edits the file, and returns a function that gives (inputs, live outputs)."""

    def __init__(self, editor, model, data, choices):
        self.editor, self.model, self.data, self.pick = editor, model, data, choices.pick
        calls = Counter(layer for layer in calls_of(model) if isinstance(layer, L.Layer))
        self.layers = list(calls)
        self.called_once = [layer for layer in calls if calls[layer] == 1]

    def same_inputs(self, stand_ins=None):
        return lambda: (self.data, live(self.model, self.data, stand_ins))

    def remove_layer(self):
        layer = self.pick(*self.layers)
        self.editor.remove_layer(layer.name)
        return self.same_inputs({layer: lambda _: lambda x, **_: keras.tree.flatten(x)[0]})

    def insert_layer(self):
        layer, new = self.pick(*self.layers), L.Activation("softsign")
        self.editor.insert_layer(new, after=layer.name)
        return self.same_inputs({layer: lambda call: lambda *a, **k: new(call(*a, **k))})

    def update_layer(self):
        kinds = L.Dense, L.Conv1D, L.Conv2D, L.Activation, L.EinsumDense, L.DepthwiseConv2D
        fitting = [layer for layer in self.layers if isinstance(layer, kinds)]
        if not fitting:
            return self.insert_layer()
        layer = self.pick(*fitting)
        self.editor.update_layer(layer.name, {"activation": "softsign"})
        layer.activation = keras.activations.softsign
        return self.same_inputs()

    def extract(self):
        layer, seen = self.pick(*self.called_once or self.layers), []
        self.editor.extract(outputs=layer.name)

        def recorded(call):
            def record(*arguments, **keywords):
                seen.append(call(*arguments, **keywords))
                return seen[-1]

            return record

        def expected():
            live(self.model, self.data, {layer: recorded})
            return self.data, [np.array(y) for y in keras.tree.flatten(seen[0])]

        return expected

    def set_input_shape(self):
        first = self.data[0]
        axis = self.pick(*range(max(first.ndim - 1, 1)))
        data = [np.concatenate([first, first], axis), *self.data[1:]]
        if axis == 0:
            data = [np.concatenate([x, x]) for x in self.data]
        for source, x in zip(self.model.inputs, data):
            shape = (source.shape[0] and len(x), *x.shape[1:])
            self.editor.set_input_shape(shape, input_name=source._keras_history.operation.name)
        return lambda: (data, live(self.model, data))

    def inline_models(self):
        self.editor.inline_models()
        return self.same_inputs()

    def set_dtype_policy(self):
        self.editor.set_dtype_policy("mixed_float16")
        self.editor.set_dtype_policy("float32")
        return self.same_inputs()

    def fold_batch_norm(self):
        self.editor.fold_batch_norm()
        return self.same_inputs()

    def ensemble(self):
        self.editor.ensemble([self.model], shares=[1, 3])
        return self.same_inputs()

    def average(self):
        self.editor.average([self.model], shares=[1, 3])
        return self.same_inputs()

    def _joined_with(self, tensors, method):
        """Join a model that halves each of these tensors. None if some are ids or texts."""
        if any(x.dtype != "float32" for x in tensors):
            return None
        given = [keras.Input(batch_shape=x.shape) for x in tensors]
        halves = [L.Rescaling(0.5)(x) for x in given]
        ends = (given, halves) if given[1:] else (given[0], halves[0])
        return method(keras.Model(*ends))

    def prepend(self):
        if not self._joined_with(self.model.inputs, self.editor.prepend):
            return self.ensemble()
        return lambda: (self.data, live(self.model, [x / 2 for x in self.data]))

    def append(self):
        if not self._joined_with(self.model.outputs, self.editor.append):
            return self.ensemble()
        return lambda: (self.data, [y / 2 for y in live(self.model, self.data)])

    def _with_deleted_rows_silenced(self, step):
        """A kernel's rows for the deleted channels become zero in the live model."""
        if re.search("mixes its channels|fewer entries", str(step)):
            raise NoOracleError("the channel cannot be silenced")
        with tempfile.TemporaryDirectory() as folder:
            self.editor.save(path := Path(folder, "narrow.keras"))
            narrow = keras.saving.load_model(path)
        for old, new in zip(self.model.weights, narrow.weights, strict=True):
            if old.ndim > 1:
                old.assign(np.where(np.isin(old.numpy(), new.numpy()), old.numpy(), 0))
        return self.data, live(self.model, self.data)

    def delete_channels(self):
        kinds = L.Dense, L.Conv1D, L.Conv2D, L.LSTM, L.GRU, L.SimpleRNN, L.Embedding
        layer = self.pick(*[each for each in self.layers if isinstance(each, kinds)] or self.layers)
        step = self.editor.delete_channels(layer.name, [0])
        return lambda: self._with_deleted_rows_silenced(step)

    def prune(self):
        step = self.editor.prune(0.4)
        return lambda: self._with_deleted_rows_silenced(step)


KINDS = [name for name in vars(Edits) if hasattr(KerasFileEditor, name) and name[0] != "_"]


def difference(outputs, wanted, tolerance):
    if (shapes := [y.shape for y in outputs]) != [y.shape for y in wanted]:
        return f"the shapes are {shapes}, not {[y.shape for y in wanted]}"
    for got, y in zip(outputs, wanted):
        if y.dtype.kind in "OSU":
            continue
        limit = tolerance * max(np.nanmax(np.abs(y.astype(float))), 0.1)
        if not np.allclose(got.astype(float), y.astype(float), rtol=0, atol=limit, equal_nan=True):
            return f"by {np.abs(got.astype(float) - y).max():.2g}"
    return None


def source_outcome(path, data, tolerance):
    scope, model = {}, keras.saving.load_model(path)  # A stateful one starts afresh.
    exec(KerasFileEditor(path).to_python(), scope)
    rebuilt = scope["build"]()
    rebuilt.load_weights(path)
    return difference(predict(rebuilt, data), predict(model, data), tolerance)


def edit_outcome(path, data, graphs, kind):
    editor, model = KerasFileEditor(path), keras.saving.load_model(path)
    expected = getattr(Edits(editor, model, data, graphs), kind)()
    editor.save(path.with_name("edited.keras"))
    edited = keras.saving.load_model(path.with_name("edited.keras"))
    try:
        inputs, wanted = expected()
    except Exception as error:
        raise NoOracleError(error) from None
    names = [x._keras_history.operation.name for x in model.inputs]
    kept = [x._keras_history.operation.name for x in edited.inputs]
    if len(kept) < len(names):
        inputs = [inputs[names.index(name)] for name in kept]
    return difference(predict(edited, inputs), wanted, graphs.tolerance)


def judged(check, *arguments):
    try:
        found = check(*arguments)
    except KerasFileError as error:
        return "refused", error.reason
    except NoOracleError as error:
        return "not run", str(error)
    except Exception as error:
        verdict = "not run" if re.search(NO_KERNEL, str(error)) else "wrong"
        return verdict, f"{type(error).__name__}: {error}"
    return ("wrong", found) if found else ("equal", "")


def outcomes(seed, folder):
    """{what was tried: (verdict, detail)}. Empty for a model that Keras itself cannot reload."""
    keras.backend.clear_session()
    graphs, path = Graphs(seed), folder / "model.keras"
    try:
        model, data = graphs.model(np.random.default_rng(seed))
        model.save(path)
        wanted = predict(model, data)
        assert not difference(predict(keras.saving.load_model(path), data), wanted, 1e-5)
    except Exception:
        return {}
    if "--source-only" in sys.argv:
        return {"source": judged(source_outcome, path, data, graphs.tolerance)}
    kind = graphs.pick(*KINDS)
    if kind == "inline_models" and not any(map(has_graph, model.layers)):
        kind = "extract"
    normalizes = any(isinstance(each, L.BatchNormalization) for each in calls_of(model))
    if kind == "fold_batch_norm" and not normalizes:
        kind = "delete_channels"
    return {
        "source": judged(source_outcome, path, data, graphs.tolerance),
        kind: judged(edit_outcome, path, data, graphs, kind),
    }


def check(count, seed=0):
    counts = {"source": Counter(), "edits": Counter()}
    while counts["source"].total() < count:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.redirect_stderr(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            found = outcomes(seed, Path(folder))
        for kind, (verdict, detail) in found.items():
            counts["source" if kind == "source" else "edits"][verdict] += 1
            if verdict != "equal":
                print(f"{seed} {kind} {verdict}: {' '.join(detail.split())[:400]}", flush=True)
        seed += 1
    return counts


if __name__ == "__main__":
    counts = check(*(int(word) for word in sys.argv[1:] if word.isdecimal()))
    print(json.dumps(counts))
    sys.exit(any(each["wrong"] or not each["equal"] for each in counts.values() if each))
