"""Whole models: branches, shared layers, nested models, and several inputs and outputs."""

import contextlib

import numpy as np

from . import inputs
from .choices import IS_KERAS_2, L, keras
from .layers import Layers

REJECTIONS = ValueError, TypeError, AttributeError, IndexError, NotImplementedError


def randomize(model, numbers):
    for weight in model.weights:
        is_drawn = "float" in str(getattr(weight, "dtype", "")) and "summary" not in weight.name
        if is_drawn and "idf" not in weight.name and all(weight.shape):
            values = numbers.normal(0, 0.5, weight.shape)
            is_positive = "variance" in weight.name or "stddev" in weight.name
            weight.assign(abs(values) + 0.5 if is_positive else values)
    for layer in model._flatten_layers():
        if isinstance(layer, L.Normalization) and layer.weights:
            layer.finalize_state()


class Graphs(Layers):
    """A choice that Keras rejects for its input is drawn again."""

    def layer(self, x, depth):
        if depth >= 2 or self.often(0.86):
            return self.built_in(x)
        return self.made(
            *[lambda: self.sequential(x, depth + 1)] * 3,
            *[lambda: self.nested([x], depth)] * 3,
            lambda: L.TimeDistributed(self.layer(keras.Input(x.shape[2:]), depth + 1)),
        )

    def sequential(self, x, depth, count=2):
        layers = []
        while len(layers) < count:
            with contextlib.suppress(*REJECTIONS):
                if isinstance(layer := self.layer(x, depth), L.Layer):
                    layers.append(layer)
        return keras.Sequential(layers)

    def nested(self, given, depth, outputs=1):
        sources = [keras.Input(x.shape[1:]) for x in given]
        first = self.joined(*sources) if sources[1:] else sources[0]
        results = self.grow([first], 2, depth + 1)[-outputs:]
        model = keras.Model(self.packed(sources), self.packed(results))
        if self.often(0.15):
            model.trainable = False
        return model

    @staticmethod
    def packed(tensors):
        return tensors if tensors[1:] else tensors[0]

    def step(self, tensors, used, depth):
        last, other = tensors[-1], self.pick(*tensors)
        if depth == 0 and self.often(0.03):
            return self.joined(*self.nested([last, other], depth, 2)([last, other]))
        if self.often(0.3):
            return self.joined(last, other)
        layer = self.pick(*used) if used and self.often(0.12) else self.layer(last, depth)
        used.append(layer)
        return layer(last)

    def grow(self, tensors, count, depth):
        used, wanted = [], len(tensors) + count
        for _ in range(200):
            try:
                made = self.step(tensors, used, depth)
            except REJECTIONS:
                continue
            sizes = [5 if size is None else size for size in made.shape[1:]]
            if sizes and sizes[-1] == made.shape[-1] and 0 < np.prod(sizes) < 3000:
                tensors.append(made)
            if len(tensors) == wanted:
                return tensors
        raise ValueError("No layer takes this tensor.")

    def head(self, x):
        rank = len(x.shape) - 2
        if rank == 1 and self.often(0.5):
            return self.recurrent(False)
        if rank in (1, 2, 3) and self.often(0.6):
            return self.named("GlobalAveragePooling " * 2 + "GlobalMaxPooling", f"{rank}D")()
        return L.Activation("linear") if None in x.shape[1:] else L.Flatten()

    def named_or_listed(self, tensors):
        if tensors[1:] and self.often(0.3):
            return dict(zip("ab", tensors))
        return self.packed(tensors)

    def functional(self, starts):
        firsts = []
        for x, layers, _ in starts:
            for layer in layers:
                x = layer(x)
            firsts.append(x)
        tensors = self.grow([*firsts], self.random.randint(1, 5), 0)
        outputs = [self.head(tensors[-1])(tensors[-1])]
        if starts[1:]:  # Each input must lead to an output.
            outputs.append(self.head(firsts[0])(firsts[0]))
        elif self.often(0.25):
            outputs.append(L.Activation("linear")(self.pick(*tensors)))
        sources = [source for source, _, _ in starts]
        model = keras.Model(self.named_or_listed(sources), self.named_or_listed(outputs))
        if IS_KERAS_2 and self.often(0.04):
            model.add_loss(keras.backend.mean(L.Dense(1)(tensors[-1]) ** 2))
        return model

    def whole_sequential(self, source, layers):
        model = keras.Sequential([source, *layers])
        x = model.outputs[0] if layers else source
        for _ in range(3):
            with contextlib.suppress(*REJECTIONS):
                layer = self.sequential(x, 1, 1).layers[0]
                model.add(layer)
                x = model.outputs[0]
        model.add(self.head(x))
        return model

    def model(self, numbers):
        """(a model, a list of its inputs' values)"""
        self.has_fixed_batch = self.often(0.05)
        starts = [inputs.start(self, numbers) for _ in range(self.pick(1, 1, 1, 1, 1, 2))]
        if len(starts) == 1 and self.often(0.25):
            model = self.whole_sequential(*starts[0][:2])
        else:
            model = self.functional(starts)
        randomize(model, numbers)
        if self.often(0.2):
            optimizer = self.pick("adam", "sgd", "rmsprop", "nadam")
            model.compile(optimizer, self.pick("mse", "huber", "binary_crossentropy"))
        return model, [data for _, _, data in starts]
