"""The Keras that is to write the models, and seeded choices."""

import os
import random

if os.environ.get("TF_USE_LEGACY_KERAS"):
    import tf_keras as keras
else:
    import keras

L, IS_KERAS_2 = keras.layers, keras.__version__.startswith("2")
STEPS, WIDTH, BATCH = 6, 4, 3


class Choices:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.tolerance = 1e-3

    def pick(self, *choices):
        return self.random.choice(choices)

    def made(self, *makers):
        return self.random.choice(makers)()

    def often(self, share):
        return self.random.random() < share

    def named(self, stems, suffix=""):
        return getattr(L, self.pick(*stems.split()) + suffix)

    def some(self, share=0.12, **settings):
        """Each setting with this chance. The others keep their defaults."""
        return {key: value for key, value in settings.items() if self.often(share)}
