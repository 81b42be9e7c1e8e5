import keras
import pytest
from keras import layers as L
from models import chain, opened

from keras_file_editor.base import names
from keras_file_editor.model import layer_facts, optimizer_facts
from keras_file_editor.model.provenance import parse_version
from keras_file_editor.runtime.record import describe

LAYERS = {
    "dense": lambda: L.Dense(2, use_bias=False),
    "einsum": lambda: L.EinsumDense("abc,cd->abd", (4, 2), bias_axes="d"),
    "separable": lambda: L.SeparableConv1D(2, 2),
    "depthwise": lambda: L.DepthwiseConv1D(2),
    "transposed": lambda: L.Conv1DTranspose(2, 2),
    "batch norm": lambda: L.BatchNormalization(scale=False),
    "layer norm": lambda: L.LayerNormalization(center=False),
    "group norm": lambda: L.GroupNormalization(2),
    "normalization": lambda: L.Normalization(),
    "prelu": lambda: L.PReLU(),
    "bidirectional": lambda: L.Bidirectional(L.GRU(2)),
    "stacked": lambda: L.RNN([L.LSTMCell(2), L.SimpleRNNCell(2, use_bias=False)]),
    "wrapped": lambda: L.TimeDistributed(L.Dense(2)),
    "spectral": lambda: L.SpectralNormalization(L.Dense(2)),
    "attention": lambda: lambda x: L.MultiHeadAttention(2, 2)(x, x),
    "grouped": lambda: lambda x: L.GroupQueryAttention(2, 2, 1)(x, x),
    "gated": lambda: lambda x: L.MultiHeadAttention(2, 2, use_gate=True)(x, x),
    "gated groups": lambda: lambda x: L.GroupQueryAttention(2, 2, 1, use_gate=True)(x, x),
    "renorm": lambda: L.BatchNormalization(renorm=True),
    "embedding": lambda: L.Embedding(5, 4),
    "spectral embedding": lambda: L.SpectralNormalization(L.Embedding(5, 4)),
    "reversible": lambda: L.ReversibleEmbedding(5, 4, tie_weights=False),
}
NEWER = ("gated", "gated groups", "renorm", "reversible", "int4")
QUANTIZED = [
    ("dense", "float8"),
    *(
        (k, mode)
        for k in ("dense", "einsum", "embedding", "reversible")
        for mode in ("int8", "int4")
    ),
]


@pytest.mark.parametrize(("kind", "mode"), [*((kind, None) for kind in LAYERS), *QUANTIZED])
def test_the_config_gives_each_weight_the_name_that_keras_does(kind, mode):
    if {kind, mode} & {*NEWER} and parse_version(keras.__version__) < (3, 15):
        pytest.skip("This Keras does not have it.")
    model = chain((4, 4), LAYERS[kind]())
    if mode:
        model.quantize(mode)
    saved, live = opened(model)._view.root, describe(model).root
    roles = [{path: w.role for path, w in root.all_weights().items()} for root in (saved, live)]
    assert roles[0] == roles[1]


def test_keys_are_spelled_as_keras_spells_them():
    for name in {*dir(keras.layers), *layer_facts.BUILT_IN_CLASSES, "MyGPT2Block", "_Private"}:
        assert names.class_key(name) == keras.src.utils.naming.to_snake_case(name)


@pytest.mark.parametrize(
    "kind",
    [
        "dense",
        "separable",
        "depthwise",
        "transposed",
        "batch norm",
        "layer norm",
        "normalization",
        "prelu",
        "bidirectional",
        "stacked",
    ],
)
def test_axes_gates_and_statistics_are_as_keras_has_them(kind):
    for layer in chain((4, 7), LAYERS[kind]())._flatten_layers():
        facts = layer_facts.of(type(layer).__name__)
        known = {weight.role: weight for weight in facts.weights}
        for weight in layer.weights if known else ():
            assert weight.trainable == known[weight.name].trains
            axis = known[weight.name].input_axis
            if 7 in weight.shape or axis is None:
                assert (7 in weight.shape) == (axis is not None and weight.shape[axis] == 7)
        if facts.gates and hasattr(layer, "units"):
            assert layer.kernel.shape[-1] == layer.units * len(facts.gates)


@pytest.mark.parametrize("name", ["Adam", "Adagrad", "Ftrl", "RMSprop", "ScheduleFreeAdamW"])
def test_slots_start_as_the_optimizer_starts_them(name):
    if not hasattr(keras.optimizers, name):
        pytest.skip("This Keras does not have it.")
    optimizer = getattr(keras.optimizers, name)(gradient_accumulation_steps=2)
    optimizer.build([keras.Variable([7.0])])
    built = [float(slot.numpy()[0]) for slot in optimizer.variables[2:]]
    starts = [
        7 if s == "weight" else s for s in optimizer_facts.slot_starts(name, optimizer.get_config())
    ]
    assert built == pytest.approx(starts + [0] * (len(built) - len(starts)))


def test_every_optimizer_of_the_installed_keras_is_listed():
    classes = (value for value in vars(keras.optimizers).values() if isinstance(value, type))
    found = {kind.__name__ for kind in classes if issubclass(kind, keras.optimizers.Optimizer)}
    assert found - optimizer_facts.OPTIMIZERS == {keras.optimizers.Optimizer.__name__}
