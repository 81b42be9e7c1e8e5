"""Save one model for each layer, with any Keras from 1.0 to 2.10, on TensorFlow or Theano.

python write_older.py FOLDER keras|tensorflow.keras [WORD ...]    # runs on Python 3.6 and newer
"""

import functools
import importlib
import itertools
import sys
import warnings
from pathlib import Path

import numpy as np

keras = importlib.import_module(sys.argv[2])
L, K = keras.layers, keras.backend
Model, Sequential = keras.models.Model, keras.models.Sequential
SHAPES = {0: (6,), 1: (6, 4), 2: (6, 6, 4), 3: (4, 4, 4, 2), "cube": (3, 3, 3), "ids": (3,)}
CASES, TWINS = {}, {}


def add(source, name, *arguments, tag="", **keywords):
    if hasattr(L, name):
        CASES[name + tag] = source, lambda x: getattr(L, name)(*arguments, **keywords)(x)


def sequential(x, *makers):
    shape = K.int_shape(x)[1:]
    return Sequential([makers[0](input_shape=shape), *(make() for make in makers[1:])])


def dense(**keywords):
    return L.Dense(6, activation="tanh", **keywords)


def nested_twice(x):
    inner = sequential(x, dense, L.BatchNormalization, dense)
    return inner(inner(x))


def partly_frozen(x):
    y = inputs = L.Input((6,))
    for trains in False, True, False:
        y = L.BatchNormalization()(dense(trainable=trains)(y))
    return Model(inputs, y)(x)


def shared(x):
    layer = dense()
    return layer(dense()(layer(x)))


def common_cases():
    for name in "BatchNormalization", "ELU", "Flatten", "LeakyReLU", "Masking", "PReLU":
        add(1, name)
    for name in "Dropout", "GaussianDropout", "GaussianNoise", "ThresholdedReLU":
        add(1, name, 0.3)
    for name in "elu", "hard_sigmoid", "relu", "softmax", "softplus", "softsign":
        add(1, "Activation", name, tag="-" + name)
    for name in "LSTM", "GRU", "SimpleRNN":
        add(1, name, 4)
        add(1, name, 3, go_backwards=True, return_sequences=True, tag="-backwards")
        CASES["Bidirectional-" + name] = 1, lambda x, n=name: L.Bidirectional(getattr(L, n)(3))(x)
    for rank in 1, 2, 3:
        for name in "AveragePooling", "MaxPooling", "GlobalAveragePooling", "GlobalMaxPooling":
            add(rank, f"{name}{rank}D")
        for name in "ZeroPadding", "UpSampling", "Cropping":
            add(rank, f"{name}{rank}D")
        add(rank, f"SpatialDropout{rank}D", 0.1)
    add(0, "Dense", 3, activation="hard_sigmoid")
    add(0, "RepeatVector", 2)
    add(1, "Permute", (2, 1))
    add(1, "Reshape", (3, 8))
    add(2, "BatchNormalization", axis=1, tag="-first")
    add(2, "PReLU", shared_axes=[1, 2], tag="-shared")
    add("ids", "Embedding", 5, 3, input_length=3)
    CASES["TimeDistributed"] = 1, lambda x: L.TimeDistributed(dense())(x)
    CASES["masked"] = "ids", lambda x: L.LSTM(3)(L.Embedding(5, 3, mask_zero=True)(x))
    CASES["sequential"] = 0, lambda x: sequential(x, dense, L.BatchNormalization, dense)
    CASES.update((f.__name__, (0, f)) for f in (nested_twice, partly_frozen, shared))


def after_convolution(name, rank, ordering):
    """Keras 1 does not save these layers' ordering, so a convolution has to show it."""

    def make(x):
        x = getattr(L, f"Convolution{rank}D")(4, *[1] * rank, dim_ordering=ordering)(x)
        return getattr(L, f"{name}{rank}D")(dim_ordering=ordering)(x)

    return make


def keras1_cases():
    for name, rank in itertools.product(("ZeroPadding", "UpSampling", "Cropping"), (2, 3)):
        del CASES[f"{name}{rank}D"]
        for ordering in "tf", "th":
            source = (4,) * (rank + 1)
            CASES[f"{name}{rank}D-{ordering}"] = source, after_convolution(name, rank, ordering)
    for mode in "valid", "same":
        for size in 2, 3:
            options = {"border_mode": mode, "tag": f"-{mode}{size}"}
            add(1, "Convolution1D", 4, size, **options)
            add(2, "Convolution2D", 4, size, size, dim_ordering="tf", **options)
            add(3, "Convolution3D", 2, size, size, size, dim_ordering="tf", **options)
            add(2, "MaxPooling2D", (size, size), dim_ordering="tf", **options)
            add(2, "AveragePooling2D", (size, size), dim_ordering="tf", **options)
            options["tag"] += "-strided"
            add(2, "Convolution2D", 4, size, size, subsample=(2, 2), dim_ordering="tf", **options)
    add("cube", "Convolution2D", 3, 3, 3, border_mode="same", dim_ordering="th", tag="-first")
    add(3, "Convolution3D", 2, 2, 2, 2, dim_ordering="th", tag="-first")
    add(2, "AtrousConvolution2D", 3, 2, 2, atrous_rate=(2, 2), dim_ordering="tf")
    add(1, "AtrousConvolution1D", 3, 2, atrous_rate=2)
    add(2, "SeparableConvolution2D", 8, 2, 2, depth_multiplier=2)
    add(2, "Deconvolution2D", 4, 2, 2, (4, 7, 7, 4), dim_ordering="tf")
    add((3, 5, 5, 2), "ConvLSTM2D", 2, 3, 3, border_mode="same")
    add(1, "LSTM", 3, consume_less="gpu", tag="-fused")
    add(1, "GRU", 3, consume_less="gpu", tag="-fused")
    add(1, "TimeDistributedDense", 3)
    for name in "Highway", "SReLU", "ParametricSoftplus":
        add(0, name)
    add(0, "MaxoutDense", 3)
    add(0, "Dense", 3, W_regularizer="l2", W_constraint="maxnorm", tag="-penalized")
    for mode in "sum", "mul", "ave", "max", "concat", "dot", "cos":
        CASES["Merge-" + mode] = 0, lambda x, mode=mode: L.merge([x, dense()(x)], mode=mode)


def keras2_cases():
    for mode in "valid", "same":
        for size in 2, 3:
            options = {"padding": mode, "tag": f"-{mode}{size}"}
            for rank in 1, 2, 3:
                add(rank, f"Conv{rank}D", 4, size, **options)
                add(rank, f"Conv{rank}DTranspose", 4, size, strides=2, **options)
                add(rank, f"SeparableConv{rank}D", 8, size, depth_multiplier=2, **options)
                add(rank, f"MaxPooling{rank}D", size, **options)
                add(rank, f"AveragePooling{rank}D", size, **options)
            add(2, "DepthwiseConv2D", size, depth_multiplier=2, **options)
            add((3, 5, 5, 2), "ConvLSTM2D", 2, size, **options)
            options["tag"] += "-strided"
            add(2, "Conv2D", 4, size, strides=2, **options)
    add(1, "Conv1D", 3, 2, padding="causal", dilation_rate=2, tag="-causal")
    add("cube", "Conv2D", 3, 3, padding="same", data_format="channels_first", tag="-first")
    add("cube", "Flatten", data_format="channels_first", tag="-first")
    if "interpolation" in L.UpSampling2D().get_config():  # TensorFlow 1.14 does not save it.
        add(2, "UpSampling2D", interpolation="bilinear", tag="-bilinear")
        add(2, "UpSampling2D", (4, 2), interpolation="bilinear", tag="-bilinear4")
    add(1, "GRU", 3, reset_after=True, tag="-after")
    add(1, "ActivityRegularization", l1=0.1)
    add(1, "ReLU", 0.5)
    add(1, "Softmax", axis=1)
    add(1, "LayerNormalization")
    add(0, "Dense", 3, kernel_regularizer="l2", kernel_constraint="maxnorm", tag="-penalized")
    for name in "Add", "Average", "Concatenate", "Maximum", "Multiply", "Attention":
        if hasattr(L, name):
            CASES[name] = 1, lambda x, n=name: getattr(L, n)()([x, L.Dense(4)(x)])
    CASES["Dot"] = 0, lambda x: L.Dot(1, normalize=True)([x, dense()(x)])
    CASES["cells"] = 1, lambda x: L.RNN([L.LSTMCell(3), L.GRUCell(2)])(x)
    CASES["encoder-decoder"] = (
        1,
        lambda x: L.LSTM(3)(x, initial_state=L.LSTM(3, return_state=True)(x)[1:]),
    )


def cudnn_cases():
    """These need a GPU, so Keras converts their weights for a plain twin, which predicts."""
    for name, options in ("LSTM", {}), ("GRU", {"reset_after": True}):
        getattr(L, "CuDNN" + name)._process_batch = lambda self, x, states: (states[0], states)
        for tag, wrap in ("", lambda layer: layer), ("-both", L.Bidirectional):
            plain = functools.partial(getattr(L, name), recurrent_activation="sigmoid", **options)
            for cases, kind in (CASES, getattr(L, "CuDNN" + name)), (TWINS, plain):
                cases[f"CuDNN{name}{tag}"] = 1, lambda x, kind=kind, wrap=wrap: wrap(kind(3))(x)


def op_cases():
    from tf_ops import OPS

    CASES.update(("op-" + name, (1, op)) for name, op in OPS.items())


def training_cases():
    optimizers = "SGD", "RMSprop", "Adagrad", "Adadelta", "Adam", "Adamax", "Nadam"
    losses = "mse", "binary_crossentropy", "categorical_crossentropy", "kld", "hinge", "mape"
    for optimizer, loss in zip(optimizers, itertools.cycle(losses)):

        def make(x, optimizer=optimizer, loss=loss):
            model = sequential(x, dense, lambda: L.Dense(2, activation="softmax"))
            model.compile(getattr(keras.optimizers, optimizer)(), loss, metrics=["accuracy"])
            model.train_on_batch(np.ones((2, 6), "float32"), np.eye(2, dtype="float32"))
            return model

        CASES["trained-" + optimizer] = 0, make


def save(folder, name, source, make):
    random, shape = np.random.RandomState(0), SHAPES.get(source, source)
    x = random.randint(0, 5, (4, 3)) if source == "ids" else random.normal(size=(4, *shape))
    x = x.astype("float32")
    inputs = L.Input(shape)
    made = make(inputs)
    model = made if isinstance(made, Model) else Model(inputs, made)
    model.set_weights(
        [random.uniform(0.3 if w.ndim < 2 else -0.7, 0.7, w.shape) for w in model.get_weights()]
    )
    model.save(str(folder / f"{name}.h5"))
    if model.get_weights():
        model.save_weights(str(folder / f"{name}.hdf5"))
    if name in TWINS:
        model = Model(inputs, TWINS[name][1](inputs))
        model.load_weights(str(folder / f"{name}.hdf5"))
    np.savez(str(folder / f"{name}.npz"), x=x, y=model.predict(x, verbose=0))


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    common_cases()
    training_cases()
    keras1_cases() if keras.__version__.startswith("1.") else keras2_cases()
    if hasattr(L, "CuDNNLSTM"):
        cudnn_cases()
    if sys.argv[2] != "keras":
        op_cases()
    for name, (source, make) in CASES.items():
        if not all(word in name for word in sys.argv[3:]):
            continue
        getattr(K, "clear_session", dict)()
        try:
            save(folder, name, source, make)
        except Exception as error:
            for path in folder.glob(f"{name}.*"):
                path.unlink()
            print(f"This Keras cannot make {name}: {error!r:.80}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]))
