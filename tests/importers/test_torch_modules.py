"""Live PyTorch modules into Keras. The module is the oracle."""

import collections
import runpy
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_file_editor import KerasFileEditor, KerasFileError, cli

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn = torch.nn
pack = nn.utils.rnn.pack_padded_sequence


def imported(net, example, **options):
    editor = KerasFileEditor.from_torch(net, example, **options)
    plan = editor.repair()
    assert "the outputs of the module" in str(plan)
    editor.save("m.keras")
    return keras.saving.load_model("m.keras"), plan


def assert_agrees(model, net, *inputs):
    arrays = [each.numpy() for each in inputs]
    with torch.no_grad():
        wanted = net.eval()(*inputs).numpy()
    got = model.predict_on_batch(arrays if arrays[1:] else arrays[0])
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def layers_of(model):
    found = collections.defaultdict(list)
    for layer in model.layers:
        found[type(layer).__name__].append(layer)
    return found


def test_what_training_needs_is_kept_and_the_module_is_left_alone():
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4, momentum=0.3),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(24, 2),
    )
    net[0].requires_grad_(False)
    net(torch.randn(8, 3, 5, 4))
    before = {key: value.clone() for key, value in net.state_dict().items()}
    model, _ = imported(net, torch.randn(1, 3, 5, 4))
    assert all(each.training for each in net.modules())
    assert all(torch.equal(value, before[key]) for key, value in net.state_dict().items())
    assert_agrees(model, net, torch.randn(3, 3, 5, 4))
    layers = layers_of(model)
    assert [layer.trainable for layer in (*layers["Conv2D"], *layers["Dense"])] == [False, True]
    assert (layers["Dropout"][0].rate, layers["BatchNormalization"][0].momentum) == (0.25, 0.7)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(11, 4), nn.Linear(4, 11, bias=False)
        self.head.weight, self.gain = self.words.weight, nn.Parameter(torch.tensor(1.0))

    def forward(self, ids):
        return self.head(torch.tanh(self.words(ids) * self.gain))


def test_tied_weights_stay_one_and_a_single_number_still_trains():
    net = Tied()
    model, _ = imported(net, torch.randint(11, (2, 5)), shapes=(None, None))
    assert_agrees(model, net, torch.randint(11, (1, 9)))
    assert sorted(np.prod(each.shape) for each in model.trainable_weights) == [1, 44]


def test_a_length_that_one_exporter_fixes_stays_free():
    net = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.2, batch_first=True)
    model, _ = imported(net, torch.randn(2, 5, 8), shapes=(None, None, 8))
    assert_agrees(model, net, torch.randn(3, 9, 8))
    assert [layer.dropout for layer in layers_of(model)["MultiHeadAttention"]] == [0.2]


def test_what_only_acts_in_training_and_is_lost_is_named():
    net = nn.Sequential(collections.OrderedDict(stem=nn.Conv2d(1, 2, 1), drop=nn.Dropout2d(0.5)))
    assert "'drop' draws at random" in str(imported(net, torch.randn(2, 1, 3, 3))[1])


def test_a_module_that_draws_is_refused():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    with pytest.raises(KerasFileError, match="other outputs each time"):
        KerasFileEditor.from_torch(Noisy(), torch.ones(2, 3))


def test_the_command_takes_a_state_dict_and_its_code(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    code = (
        "from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(3, 2), nn.GELU())\n"
    )
    Path("my_nets.py").write_text(code)
    net = __import__("my_nets").build()
    torch.save(net.state_dict(), "weights.pt")
    np.save("x.npy", np.ones((1, 3), "float32"))
    line = "repair weights.pt --torch my_nets:build --inputs x.npy -o m.keras"
    assert cli.run(line.split()) == 0
    assert_agrees(keras.saving.load_model("m.keras"), net, torch.randn(4, 3))


@pytest.mark.parametrize("name", ["scripted.pt", "program.pt2"])
def test_the_advice_for_a_file_with_code_works(name):
    net, example = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), torch.randn(2, 3)
    if name.endswith("2"):
        free = ({0: torch.export.Dim.DYNAMIC},)
        torch.export.save(torch.export.export(net, (example,), dynamic_shapes=free), name)
    else:
        torch.jit.script(net).save(name)
    with pytest.raises(KerasFileError) as refused:
        KerasFileEditor(name)
    names = {"torch": torch, "KerasFileEditor": KerasFileEditor, "path": name, "example": example}
    for line in str(refused.value).splitlines()[1:]:
        exec(line.strip(), names)
    names["editor"].repair()
    names["editor"].save("m.keras")
    assert_agrees(keras.saving.load_model("m.keras"), net, torch.randn(4, 3))


class Calling(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, *inputs):
        return self.function(self.parts, *inputs)


def last_token(parts, x, mask):
    return x[torch.arange(x.size(0)), mask.sum(1) - 1]


STEPS, MASK = torch.arange(6.0).view(2, 3, 1), torch.tensor([[1, 1, 0], [1, 1, 1]])
# For each: the function, the example, and inputs on which an exporter gets it wrong.
EDGES = {
    "floor division": (lambda _, x: x // 7, [MASK * 9], [torch.tensor([[-15, -3, 15]])]),
    "log-sigmoid": (
        lambda _, x: nn.functional.logsigmoid(x),
        [torch.randn(2, 2)],
        [torch.tensor([[-200.0, 200]])],
    ),
    "an index of -1": (last_token, [STEPS, MASK], [STEPS, MASK * torch.tensor([[1], [0]])]),
}


@pytest.mark.parametrize("name", EDGES)
def test_what_an_exporter_gets_wrong_is_right(name):
    function, example, inputs = EDGES[name]
    net = Calling(function)
    assert_agrees(imported(net, tuple(example))[0], net, *inputs)


def test_a_branch_on_a_free_length_is_refused():
    net = Calling(lambda _, x: (x if x.size(1) <= 64 else x[:, -64:]).mean(1))
    with pytest.raises(KerasFileError, match="for a long sequence"):
        KerasFileEditor.from_torch(net, STEPS, shapes=(None, None, 1))


def test_a_hash_that_needs_64_bits_is_refused():
    with pytest.raises(KerasFileError, match="differs"):
        KerasFileEditor.from_torch(Calling(lambda _, x: x * 1000003 % 20), MASK + 2).repair()


def test_a_part_behind_a_detach_is_frozen():
    net = Calling(lambda p, x: p.b(p.a(x).detach()), a=nn.Linear(1, 2), b=nn.Linear(2, 1))
    model, plan = imported(net, STEPS)
    assert [layer.trainable for layer in layers_of(model)["Dense"]] == [False, True]
    assert "stops a gradient" in str(plan)


def test_a_row_of_zeros_gives_a_norm_no_nan_gradient():
    net = Calling(lambda p, x: p.a(x).norm(dim=1), a=nn.Linear(2, 2, bias=False))
    model, _ = imported(net, torch.randn(2, 2))
    model.compile("sgd", "mse")
    model.train_on_batch(np.float32([[1, 2], [0, 0]]), np.ones(2, "float32"))
    assert np.isfinite(model.get_weights()[0]).all()


def test_a_branch_on_a_value_is_refused():
    net = Calling(lambda _, x: x / 255 if x.max() > 200 else x * 2)
    with pytest.raises(KerasFileError, match="large values"):
        KerasFileEditor.from_torch(net, STEPS)


def test_a_frozen_kernel_with_lora_merged_into_it_trains():
    def merged(p, x):
        return nn.functional.linear(x, p.base.weight + p.b.weight @ p.a.weight)

    base = nn.Linear(3, 3, bias=False).requires_grad_(False)
    net = Calling(merged, base=base, a=nn.Linear(3, 1), b=nn.Linear(1, 3))
    model, plan = imported(net, torch.randn(2, 3))
    assert [each.shape for each in model.trainable_weights] == [(3, 3)]
    assert "trains as a whole" in str(plan)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.function(x * self.scale)


F = nn.functional


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.binary_cross_entropy_with_logits(x, x.sign().relu(), reduction="none"),
        lambda x: torch.logaddexp(x, x - 1) + F.logsigmoid(x),
        lambda x: torch.log1p(x.abs()) + torch.expm1(-x.abs()) / 2,
        lambda x: torch.cdist(x, x) + F.pairwise_distance(x, x),
        lambda x: F.cosine_similarity(x, x.flip(1)),
    ],
)
def test_functions_stay_right_at_extreme_values_and_their_gradients_finite(function):
    net = Applying(function)
    x = torch.tensor([[100, -120, 17, -20], [2e-8, 1e-5, 1e-5, 3e-6]])
    model, _ = imported(net, torch.randn(2, 4))
    wanted = net(x).detach().numpy()
    np.testing.assert_allclose(model.predict_on_batch(x.numpy()), wanted, 1e-3, 3e-9)
    model.compile("sgd", "mse")
    model.train_on_batch(x.numpy(), wanted + 1)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_biases_that_attention_gains_are_named():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(4, 12, bias=False), nn.Linear(4, 4)

        def forward(self, x):
            heads = self.qkv(x).unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4)
            return self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

    assert "got zeros" in str(imported(Attention(), torch.randn(2, 3, 4))[1])


def test_its_modules_are_classes_in_the_source(own_registry):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mix = torch.nn.LayerNorm(4), torch.nn.Linear(4, 4)
            self.gain = torch.nn.Parameter(torch.rand(4))

        def forward(self, x):
            return x + torch.sin(self.mix(self.norm(x))) * self.gain

    net, x = torch.nn.Sequential(Block(), Block(), Block()).eval(), torch.rand(2, 4)
    editor = KerasFileEditor.from_torch(net, x)
    editor.repair()
    code = editor.to_python("net.py", classes=True)
    assert code.count("class ") == code.count("class Block(") == code.count("add_weight") == 1
    model = runpy.run_path("net.py")["build"]()
    model.load_weights("net.weights.h5")
    np.testing.assert_allclose(model.predict_on_batch(x.numpy()), net(x).detach(), atol=1e-5)


class Noisy(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y + torch.randn_like(y) if self.training else y


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data *= torch.ones(4, 4).tril()
        return super().forward(x)


class Reversing(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        if y.requires_grad:
            y.register_hook(lambda gradient: -gradient)
        return y * 2


class Still(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)[0].eval()
        return self


def two_grus(change):
    net = Calling(lambda p, x: p.b(p.a(x)[0])[0], a=nn.GRU(4, 4), b=nn.GRU(4, 4))
    change(net.parts.a, net.parts.b)
    return net


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Noisy(4, 4), "'Noisy' runs other code in training"),
        (lambda: Masked(4, 4), "'Masked' changed a weight in each call"),
        (lambda: Reversing(4, 4), "a hook on a gradient"),
        (lambda: Still(nn.BatchNorm1d(4)), "'0' kept to `eval` mode"),
        (lambda: two_grus(lambda a, b: a.weight_ih_l0.requires_grad_(False)), "of 'parts.a' were"),
        (lambda: two_grus(lambda a, b: setattr(b, "weight_hh_l0", a.weight_hh_l0)), "train apart"),
    ],
)
def test_what_trains_otherwise_is_named(make, words):
    assert words in str(imported(make(), torch.randn(2, 4, 4))[1])


def test_a_rate_that_goes_by_the_mode_is_kept_without_a_note():
    class Mixing(nn.Linear):
        def forward(self, x):
            heads = super().forward(x)[:, None]
            rate = 0.3 if self.training else 0
            return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=rate)

    model, plan = imported(Mixing(4, 4), torch.randn(2, 3, 4))
    assert [layer.rate for layer in layers_of(model)["Dropout"]] == [0.3]
    assert "other code" not in str(plan)


def test_the_deviation_of_a_constant_row_has_a_finite_gradient():
    net, x = Applying(lambda x: x.std(1)), torch.tensor([[0.0, 0, 0, 0], [1, 2, 3, 5]])
    model, _ = imported(net, torch.randn(2, 4))
    assert_agrees(model, net, x)
    model.compile("sgd", "mse")
    model.train_on_batch(x.numpy(), np.ones(2, "float32"))
    assert np.isfinite(model.get_weights()[0]).all()


def test_a_bag_of_embeddings_and_the_data_of_a_tensor():
    def scaled(parts, ids):
        means = parts.bag(ids)
        return means / means.data.abs().amax(1, True)

    net = Calling(scaled, bag=nn.EmbeddingBag(9, 3))
    model, plan = imported(net, torch.randint(9, (2, 5)))
    assert_agrees(model, net, torch.randint(9, (3, 5)))
    assert "stops a gradient" in str(plan)


def test_a_model_is_filled_whose_length_equals_its_channels():
    net, x = nn.Sequential(nn.Conv1d(4, 4, 2), nn.ReLU()), torch.randn(2, 4, 4)
    editor = KerasFileEditor.from_torch(net, x)
    editor.repair(
        keras.Sequential([keras.Input((4, 4)), keras.layers.Conv1D(4, 2, 1, activation="relu")])
    )
    editor.save("m.keras")
    got = keras.saving.load_model("m.keras").predict_on_batch(x.mT.numpy())
    np.testing.assert_allclose(got, net(x).mT.detach(), atol=1e-5)


class Packing(nn.Module):
    def __init__(self, recurrent, ending):
        super().__init__()
        self.words, self.recurrent, self.ending = nn.Embedding(9, 3), recurrent, ending

    def forward(self, ids, lengths=None):
        lengths = (ids != 0).sum(1) if lengths is None else lengths
        packed = pack(self.words(ids), lengths.cpu(), batch_first=True, enforce_sorted=False)
        packed, states = self.recurrent(packed)
        if self.ending == "state":
            return torch.cat([*states[0][-2:]], -1)
        padding = -50 if self.ending == "maximum" else 0
        steps, _ = nn.utils.rnn.pad_packed_sequence(packed, True, padding)
        return steps.max(1).values if self.ending == "maximum" else steps


@pytest.mark.parametrize(
    ("recurrent", "ending", "takes_lengths"),
    [
        (lambda: nn.LSTM(3, 2, num_layers=2, bidirectional=True), "state", True),
        (lambda: nn.GRU(3, 2, batch_first=True, bidirectional=True), "steps", False),
        (lambda: nn.LSTM(3, 2), "maximum", True),
        (lambda: nn.LSTM(3, 2), "state", False),
    ],
)
def test_packed_sequences_become_masks(recurrent, ending, takes_lengths):
    def inputs_for(*lengths):
        lengths = torch.tensor(lengths)
        ids = torch.randint(1, 9, (len(lengths), int(lengths.max())))
        ids = ids * (torch.arange(ids.shape[1]) < lengths[:, None])
        return (ids, lengths) if takes_lengths else (ids,)

    net, example = Packing(recurrent(), ending), inputs_for(3, 5)
    model, plan = imported(net, example, shapes=[(None,) * x.ndim for x in example])
    assert ("longest sample" in str(plan)) == (ending != "state")
    assert pack is nn.utils.rnn.pack_padded_sequence and "forward" not in vars(net.recurrent)
    for lengths in (2, 7, 1, 4), (1,):
        assert_agrees(model, net, *inputs_for(*lengths))


@pytest.mark.parametrize(
    "function",
    [
        lambda parts, x: torch.cat([parts.drop(x), x], 1),
        lambda parts, x: torch.cat([parts.drop(x), parts.drop(x) - parts.drop(x)], 1),
        lambda parts, x: torch.cat([nn.functional.dropout(x, 0.4, False), parts.drop(x)], 1),
    ],
    ids=["a path beside it", "several calls", "one that is always off"],
)
def test_a_dropout_acts_where_it_did_and_nowhere_else(function):
    net, x = Calling(function, drop=nn.Dropout(0.5)), torch.ones(4000, 1)
    model, _ = imported(net, x[:2])
    spread = keras.ops.convert_to_numpy(model(x.numpy(), training=True)).std(0)
    np.testing.assert_allclose(spread, net.train()(x).std(0), atol=0.1)


def test_a_normalization_that_never_takes_a_batch_s_statistics_is_named():
    def function(parts, x):
        stored = parts.norm.running_mean, parts.norm.running_var
        return nn.functional.batch_norm(x, *stored, parts.norm.weight, parts.norm.bias)

    _, plan = imported(Calling(function, norm=nn.BatchNorm1d(3)), torch.randn(2, 3))
    assert "kept to `eval` mode" in str(plan)


def test_a_pooling_over_the_whole_free_length():
    def function(parts, x):
        features = parts.conv(x)
        return nn.functional.max_pool1d(features, features.size(2)).squeeze(2)

    net = Calling(function, conv=nn.Conv1d(3, 2, 2))
    model, _ = imported(net, torch.randn(2, 3, 6), shapes=(None, 3, None))
    assert_agrees(model, net, torch.randn(1, 3, 11))


def test_a_query_that_sees_no_key_leaves_the_weights_finite():
    def function(parts, x):
        is_seen = (x[:, None, None, :, 0] > 0) & torch.ones(4, 4, dtype=torch.bool).tril()
        query = parts.query(x)[:, None]
        return nn.functional.scaled_dot_product_attention(query, query, x[:, None], is_seen)

    x = torch.randn(2, 4, 3)
    x[:, 0, 0] = -1
    model, _ = imported(Calling(function, query=nn.Linear(3, 3)), x)
    model.compile("sgd", "mse")
    model.train_on_batch(x.numpy(), np.zeros((2, 1, 4, 3)))
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_another_epsilon_in_the_user_s_model_is_named():
    own = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()])
    editor = KerasFileEditor.from_torch(nn.Sequential(nn.BatchNorm1d(3)), torch.randn(2, 3))
    assert "write `epsilon=1e-05`" in str(editor.repair(own))


def test_a_normalization_without_a_scale_still_takes_the_batch_s_statistics():
    net, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, affine=False)), torch.randn(8, 3)
    model, _ = imported(net, x)
    got = keras.ops.convert_to_numpy(model(x.numpy(), training=True))
    np.testing.assert_allclose(got, net.train()(x).detach(), atol=1e-4)


def test_a_cropped_or_frozen_layer_fills_its_twin_with_its_bias():
    net = nn.Sequential(nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), nn.Conv2d(2, 3, 1))
    net[1].weight.requires_grad = False
    layers, x = keras.layers, torch.randn(2, 4, 3, 3)
    first = [layers.Conv2DTranspose(2, 3, 2), layers.Cropping2D(((1, 0), (1, 0)))]
    own = keras.Sequential([keras.Input((3, 3, 4)), *first, layers.Conv2D(3, 1)])
    editor = KerasFileEditor.from_torch(net, x)
    editor.repair(own)
    editor.load_into(own)
    wanted = net(x).detach().movedim(1, -1)
    np.testing.assert_allclose(own.predict_on_batch(x.movedim(1, -1).numpy()), wanted, atol=1e-4)


def test_a_model_that_differs_only_for_large_values_is_not_filled():
    net = nn.Sequential(nn.Linear(3, 8), nn.ReLU6(), nn.Linear(8, 2))
    layers = [keras.layers.Dense(8, "relu"), keras.layers.Dense(2)]
    with pytest.raises(KerasFileError, match="does not fit"):
        KerasFileEditor.from_torch(net, torch.randn(2, 3)).repair(
            keras.Sequential([keras.Input((3,)), *layers])
        )


class BehindALinear(nn.Module):
    """A Linear with a function behind it, which gets the module too."""

    def __init__(self, function):
        super().__init__()
        self.first, self.spare, self.function = nn.Linear(2, 2), nn.Linear(2, 2), function
        self.register_buffer("mean", torch.zeros(2))
        self.register_buffer("variance", torch.ones(2))
        self.calls = 0

    def forward(self, x):
        return self.function(self, self.first(x))


def test_a_call_in_training_mode_leaves_nothing_behind():
    def normalized(net, x):
        y = nn.functional.batch_norm(x, net.mean, net.variance, training=net.training)
        if net.training:
            net.calls += 1
            net.variance = net.variance * 2
        return y

    net = BehindALinear(normalized)
    model, _ = imported(net, torch.randn(8, 2))
    assert (net.mean.tolist(), net.variance.tolist(), net.calls) == ([0, 0], [1, 1], 0)
    assert_agrees(model, net, torch.randn(3, 2))


def test_a_dropout_in_place_reaches_every_later_use():
    def dropping(net, x):
        nn.functional.dropout(x, 0.5, net.training, inplace=True)
        return x

    model, _ = imported(BehindALinear(dropping), torch.randn(8, 2))
    y = keras.ops.convert_to_numpy(model(np.ones((200, 2), "float32"), training=True))
    assert 0.35 < (y == 0).mean() < 0.65


def test_parameters_that_no_output_needs_are_named_and_counted():
    _, plan = imported(BehindALinear(lambda net, x: x), torch.randn(8, 2))
    assert "'spare.weight'" in str(plan) and (plan.kept, plan.dropped) == (6, 6)


class Angle(nn.Module):
    def forward(self, x):
        return torch.atan2(x[:, 0], x[:, 1])


def test_an_angle_is_right_on_the_axes():
    model, _ = imported(Angle(), torch.randn(2, 2))
    values = torch.tensor([-2.0, -0.0, 0.0, 1e-20, 3.0])
    assert_agrees(model, Angle(), torch.cartesian_prod(values, values))


@pytest.mark.parametrize("shift", [3, -3])
def test_a_roll_wraps_around_a_short_sequence(shift):
    net = BehindALinear(lambda net, x: x.roll(shift, 1))
    model, _ = imported(net, torch.randn(2, 6, 2), shapes=(None, None, 2))
    for length in 1, 2, 3, 5:
        assert_agrees(model, net, torch.randn(2, length, 2))


def test_a_bound_that_wraps_for_a_short_sequence_is_named():
    net = BehindALinear(lambda net, x: x[:, x.size(1) - 3 :].sum(1))
    _, plan = imported(net, torch.randn(2, 6, 2), shapes=(None, None, 2))
    assert "For a size below 3" in str(plan)


def test_a_mask_that_is_true_for_padding_needs_no_long_sample():
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

        def forward(self, x, is_padding):
            lengths.append(x.shape[1])
            return self.attention(x, x, x, key_padding_mask=is_padding)[0]

    lengths, net = [], Attending()
    example = torch.randn(2, 6, 4), torch.arange(6) > torch.tensor([[3], [5]])
    model, _ = imported(net, example, shapes=((None, None, 4), (None, None)))
    assert_agrees(model, net, *example)
    assert max(length for length in lengths if isinstance(length, int)) < 2000


@pytest.mark.parametrize("scale", [0.5, 1])
def test_a_scale_that_goes_into_the_queries_is_named(scale):
    def attend(parts, x):
        query, key, value = (parts[name](x) for name in "qkv")
        return parts["o"]((query @ key.transpose(1, 2) * scale).softmax(-1) @ value)

    net = Calling(attend, **{name: nn.Linear(4, 4) for name in "qkvo"})
    _, plan = imported(net, torch.randn(2, 3, 4))
    assert ("has a fixed scale" in str(plan)) == (scale != 0.5)


def test_an_encoder_without_dropout_takes_a_mask_that_is_true_for_padding():
    net = Calling(
        lambda parts, x, is_padding: parts["block"](x, src_key_padding_mask=is_padding),
        block=nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True),
    )
    example = torch.randn(2, 6, 4), torch.arange(6) > torch.tensor([[3], [5]])
    model, _ = imported(net, example)
    assert layers_of(model)["MultiHeadAttention"]
    assert_agrees(model, net, *example)


def test_an_edit_of_a_module_imports_it_first():
    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    editor = KerasFileEditor.from_torch(net, torch.randn(2, 4))
    editor.prune(0.5)
    editor.save("m.keras")
    assert keras.saving.load_model("m.keras").layers[-1].kernel.shape == (4, 2)


def test_a_negative_index_stays_in_its_sample():
    net = Calling(lambda parts, x, lengths: x[torch.arange(x.size(0)), lengths - 1])
    x = torch.randn(3, 4, 2)
    model, _ = imported(net, (x, torch.tensor([1, 2, 3])))
    assert_agrees(model, net, x, torch.tensor([0, 0, 2]))


def test_a_branch_on_a_size_far_from_the_example_is_refused():
    net = Calling(lambda parts, x: x[:, :3000] * 2 if x.size(1) > 3000 else x + 1)
    with pytest.raises(KerasFileError, match="branches on a size"):
        imported(net, torch.randn(2, 40), shapes=(None, None))


def test_noise_that_a_number_turns_on_in_training_is_named():
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.randn_like(x) * (0.5 if self.training else 0.0))

    _, plan = imported(Noisy(4, 2), torch.randn(2, 4))
    assert "runs other code in training" in str(plan)


def test_an_encoder_that_pytorch_runs_in_two_ways_is_named():
    block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    net = Calling(
        lambda parts, x, is_padding: parts["encoder"](x, src_key_padding_mask=is_padding),
        encoder=nn.TransformerEncoder(block, 1),
    )
    _, plan = imported(net, (torch.randn(2, 6, 4), torch.arange(6) > torch.tensor([[3], [5]])))
    assert "gives zeros for padded steps" in str(plan)


def test_statistics_that_were_switched_off_stay_in_training():
    net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    net[1].track_running_stats = False
    model, _ = imported(net, torch.randn(2, 4))
    model(np.float32([[1, 2, 3, 4], [5, 6, 7, 9]]), training=True)
    assert not keras.ops.any(layers_of(model)["BatchNormalization"][0].moving_mean)


def test_a_normalization_that_one_sample_skips_is_named():
    net = Calling(lambda parts, x: parts["norm"](x) if len(x) > 1 else x, norm=nn.BatchNorm1d(4))
    assert "runs only for some batch sizes" in str(imported(net, torch.randn(3, 4))[1])


def test_the_padding_row_of_the_embedding_function_is_named():
    net = Calling(
        lambda parts, ids: nn.functional.embedding(ids, parts["table"].weight, padding_idx=0),
        table=nn.Linear(3, 9, bias=False),
    )
    assert "`padding_idx` now trains" in str(imported(net, torch.tensor([[1, 0], [2, 3]]))[1])


def test_an_output_that_keeps_its_channels_first_is_named():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.LocalResponseNorm(2))
    editor = KerasFileEditor.from_torch(net, torch.randn(2, 3, 5, 7))
    reason = editor.to_channels_last().reason
    editor.save("m.keras")
    is_first = keras.saving.load_model("m.keras").output_shape == (None, 4, 3, 5)
    assert is_first and "stays as it was" in reason


def test_log1p_keeps_its_digits_in_a_compiled_prediction():
    model, _ = imported(Calling(lambda parts, x: torch.log1p(x)), torch.rand(2, 3))
    assert [type(each).__name__ for each in model.operations[1:]] == ["Log1p"]
    x = np.float32([[1e-7, 1e-6, 1e-3]])
    np.testing.assert_allclose(model.predict_on_batch(x), np.log1p(x), rtol=1e-5)


@pytest.mark.parametrize("shapes", [None, (None, 1, None, None)])
def test_a_nearest_resize_picks_the_pixels_that_pytorch_does(shapes):
    net, x = nn.Upsample(size=(14, 46)), torch.randn(1, 1, 62, 30)
    model, _ = imported(net, torch.randn(2, 1, 12, 12) if shapes else x, shapes=shapes)
    assert_agrees(model, net, x)


def test_a_recurrent_module_that_is_called_in_several_ways_stays_one_layer():
    def forecast(parts, x):
        steps, state = parts["rnn"](x)
        first, state = parts["rnn"](steps[:, -1:], state)
        return first + parts["rnn"](first, state)[0]

    net = Calling(forecast, rnn=nn.GRU(2, 2, batch_first=True))
    model, _ = imported(net, torch.randn(2, 4, 2))
    assert len(layers_of(model)["GRU"]) == 1
    assert_agrees(model, net, torch.randn(3, 4, 2))


def test_a_weight_that_is_assigned_in_each_call_is_named():
    class Bounded(nn.Linear):
        def forward(self, x):
            self.weight.data = torch.renorm(self.weight.data, p=2, dim=0, maxnorm=0.25)
            return super().forward(x)

    assert "changed a weight in each call" in str(imported(Bounded(4, 2), torch.randn(2, 4))[1])


def test_one_layer_normalization_serves_inputs_of_two_ranks():
    net = Calling(lambda parts, x: parts["norm"](parts["norm"](x).amax(1)), norm=nn.LayerNorm(4))
    nn.init.normal_(next(net.parameters()))
    model, _ = imported(net, torch.randn(2, 3, 4))
    assert len(layers_of(model)["LayerNormalization"]) == 1
    assert_agrees(model, net, torch.randn(5, 3, 4))
