"""State dicts whose order or layout misleads. NumPy computes what PyTorch would."""

import keras
import numpy as np
import pytest
from keras import layers as L

from keras_file_editor import KerasFileEditor, RepairError

save_file = pytest.importorskip("safetensors.numpy").save_file
RANDOM = np.random.default_rng(0)


def drawn(*shape):
    return RANDOM.normal(size=shape).astype("float32")


def filled(tensors, model, **options):
    save_file({name: np.ascontiguousarray(each) for name, each in tensors.items()}, "m.safetensors")
    editor = KerasFileEditor("m.safetensors")
    plan = editor.repair(model, **options)
    editor.save("m.keras")
    return keras.saving.load_model("m.keras"), plan


def chain_of(names, x):
    """(the state dict, the Keras model, PyTorch's output) for Linear modules in this order."""
    tensors = {f"{name}.weight": drawn(3, 3) for name in names}
    for weight in tensors.values():
        x = np.tanh(x @ weight.T)
    layers = [L.Dense(3, "tanh", use_bias=False) for _ in names]
    return tensors, keras.Sequential([keras.Input((3,)), *layers]), x


def test_numbered_modules_pair_by_order():
    x = drawn(2, 3)
    tensors, model, y = chain_of(["fc1", "fc2", "fc10"], x)
    np.testing.assert_allclose(filled(tensors, model)[0](x), y, atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_other_names_are_a_tie_that_a_recording_settles(seed):
    roles = np.random.default_rng(seed).permutation(["up", "down", "gate"])
    x = drawn(2, 3)
    tensors, model, y = chain_of([f"blocks.{n}.{role}" for n in range(3) for role in roles], x)
    with pytest.raises(RepairError, match="ambiguous") as refusal:
        filled(tensors, model)
    filled(tensors, model, hints=refusal.value.hints[1])
    result, plan = filled(tensors, model, inputs=x[:1], expected=y[:1])
    np.testing.assert_allclose(result(x), y, atol=1e-5)
    assert plan.proof == "run"


def test_parallel_branches_have_no_order():
    x = keras.Input((3,))
    branches = [L.Dense(3, activation, use_bias=False)(x) for activation in ("relu", "tanh")]
    with pytest.raises(RepairError, match="ambiguous"):
        filled(
            {"fc1.weight": drawn(3, 3), "fc2.weight": drawn(3, 3)}, keras.Model(x, sum(branches))
        )


def test_a_flattened_image_keeps_its_order_through_a_concatenation():
    image, extra = keras.Input((5, 6, 3)), keras.Input((2,))
    joined = L.Concatenate()([extra, L.Flatten()(L.ReLU()(image))])
    model = keras.Model([image, extra], L.Dense(4, use_bias=False)(joined))
    weight, x, more = drawn(4, 92), drawn(2, 5, 6, 3), drawn(2, 2)
    flat = np.maximum(x, 0).transpose(0, 3, 1, 2).reshape(2, -1)
    result, _ = filled({"fc.weight": weight}, model)
    np.testing.assert_allclose(result([x, more]), np.hstack([more, flat]) @ weight.T, atol=1e-4)


def test_an_input_with_its_channels_first_is_flattened_as_it_is():
    model = keras.Sequential([keras.Input((3, 5, 6)), L.Flatten(), L.Dense(4, use_bias=False)])
    weight, x = drawn(4, 90), drawn(2, 3, 5, 6)
    result, _ = filled({"fc.weight": weight}, model)
    np.testing.assert_allclose(result(x), x.reshape(2, -1) @ weight.T, atol=1e-4)


V, G, U, W = drawn(4, 3), drawn(4, 1), drawn(4), drawn(3)


@pytest.mark.parametrize(
    ("parts", "weight"),
    [
        ({"weight_g": G, "weight_v": V}, G * V / np.linalg.norm(V, axis=1, keepdims=True)),
        ({"weight_orig": V, "weight_u": U, "weight_v": W}, V / (U @ V @ W)),
        ({"weight_orig": V, "weight_mask": np.float32(V > 0)}, np.maximum(V, 0)),
    ],
)
def test_a_computed_weight_is_folded(parts, weight):
    model = keras.Sequential([keras.Input((3,)), L.Dense(4, use_bias=False)])
    result, plan = filled({f"fc.{name}": part for name, part in parts.items()}, model)
    np.testing.assert_allclose(result.layers[0].kernel, weight.T, rtol=1e-4)
    assert not plan.losses


def test_a_gru_without_biases_needs_reset_after():
    model = keras.Sequential([keras.Input((2, 3)), L.GRU(4, use_bias=False, reset_after=False)])
    with pytest.raises(RepairError, match="reset_after"):
        filled({"gru.weight_ih_l0": drawn(12, 3), "gru.weight_hh_l0": drawn(12, 4)}, model)


def test_a_recording_finds_blocks_that_are_called_backwards():
    x = drawn(2, 3)
    tensors, model, y = chain_of([f"up.{number}" for number in range(6, 0, -1)], x)
    result, _ = filled(tensors, model, inputs=x[:1], expected=y[:1])
    np.testing.assert_allclose(result(x), y, atol=1e-5)


def test_a_hinted_weight_is_placed_as_stored_and_the_rest_is_paired():
    x = drawn(2, 3)
    tensors, model, y = chain_of(["fc1", "fc2"], x)
    tensors["fc2.weight"] = tensors["fc2.weight"].T  # As GPT-2 stores its kernels.
    hints = {"fc2.weight": f"{model.layers[1].name}/kernel"}
    new, plan = filled(tensors, model, hints=hints, inputs=x, expected=y)
    assert plan.proof == "run"
    np.testing.assert_allclose(new(x), y, atol=1e-5)


def test_a_flatten_behind_a_mean_over_the_height_has_its_rows_moved():
    tensors, x = {"conv.weight": drawn(3, 2, 1, 1), "fc.weight": drawn(2, 12)}, drawn(2, 5, 4, 2)
    image = keras.Input((5, 4, 2))
    columns = keras.ops.mean(L.Conv2D(3, 1, use_bias=False)(image), axis=1)
    model = keras.Model(image, L.Dense(2, use_bias=False)(L.Flatten()(columns)))
    features = np.einsum("nhwi,oi->nohw", x, tensors["conv.weight"][..., 0, 0]).mean(2)
    wanted = features.reshape(2, -1) @ tensors["fc.weight"].T
    np.testing.assert_allclose(filled(tensors, model)[0](x), wanted, atol=1e-5)


class Holder(L.Layer):
    def __init__(self, *layers):
        super().__init__()
        self.held = list(layers)

    def call(self, x):
        for layer in self.held:
            x = layer(x)
        return x


@pytest.mark.parametrize("held_count", [1, 2, 3])
def test_an_image_from_a_custom_layer_is_not_flattened_without_a_word(held_count):
    layers = [L.Conv2D(3, 1, use_bias=False), L.Flatten(), L.Dense(2, use_bias=False)]
    model = keras.Sequential(
        [keras.Input((2, 2, 5)), Holder(*layers[:held_count]), *layers[held_count:]]
    )
    save_file({"conv.weight": drawn(3, 5, 1, 1), "fc.weight": drawn(2, 12)}, "m.safetensors")
    assert "may order an image's values" in str(KerasFileEditor("m.safetensors").plan_repair(model))


@pytest.mark.parametrize("units", [3, 4])
def test_an_einsum_dense_gets_the_layout_of_its_equation(units):
    tensors, x = {"fc.weight": drawn(units, 3), "fc.bias": drawn(units)}, drawn(2, 3)
    model = keras.Sequential([keras.Input((3,)), L.EinsumDense("ac,dc->ad", units, bias_axes="d")])
    wanted = x @ tensors["fc.weight"].T + tensors["fc.bias"]
    np.testing.assert_allclose(filled(tensors, model)[0](x), wanted, atol=1e-5)


def test_a_square_matrix_beside_transposed_ones_is_named():
    tensors = {"a.weight": drawn(3, 4), "a.bias": drawn(4), "b.weight": drawn(4, 4)}
    model = keras.Sequential([keras.Input((3,)), L.Dense(4), L.Dense(4, use_bias=False)])
    with pytest.warns(UserWarning, match="'b' is square"):
        filled(tensors, model)


def test_a_flatten_that_turns_its_image_has_its_rows_moved():
    layers = L.PReLU(shared_axes=[2, 3]), L.Flatten("channels_first"), L.Dense(4, use_bias=False)
    model, x = keras.Sequential([keras.Input((3, 5, 6)), *layers]), np.abs(drawn(2, 3, 5, 6))
    tensors = {"act.weight": drawn(3), "fc.weight": drawn(4, 90)}
    wanted = x.reshape(2, -1) @ tensors["fc.weight"].T
    np.testing.assert_allclose(filled(tensors, model)[0](x), wanted, atol=1e-4)


def test_a_reshape_that_pytorch_may_have_had_in_two_ways_is_named():
    def plan_for(shape, *layers):
        model = keras.Sequential([keras.Input(shape), *layers])
        return str(KerasFileEditor("m.safetensors").plan_repair(model))

    save_file({"conv.weight": drawn(3, 5, 1, 1), "fc.weight": drawn(2, 12)}, "m.safetensors")
    layers = L.Conv2D(3, 1, use_bias=False), L.Reshape((4, 3)), L.Flatten()
    assert "may order" in plan_for((2, 2, 5), *layers, L.Dense(2, use_bias=False))
    layers = L.Conv2D(3, 1, use_bias=False), L.Flatten("channels_first")
    assert "may order" in plan_for((2, 2, 5), *layers, L.Dense(2, use_bias=False))
    save_file({"fc.weight": drawn(12, 5), "conv.weight": drawn(2, 3, 1)}, "m.safetensors")
    layers = L.Dense(12, use_bias=False), L.Reshape((4, 3)), L.Conv1D(2, 1, use_bias=False)
    assert "view(-1, channels, steps)" in plan_for((5,), *layers)


def test_the_one_slope_of_a_default_prelu_goes_to_each_feature():
    x, tensors, layers = drawn(2, 3), {}, []
    y = x
    for number, slope in enumerate([0.25, -0.5]):
        tensors[f"{2 * number}.weight"] = drawn(3, 3)
        tensors[f"{2 * number + 1}.weight"] = np.float32([slope])
        layers += [L.Dense(3, use_bias=False), L.PReLU()]
        y = y @ tensors[f"{2 * number}.weight"].T
        y = np.where(y > 0, y, slope * y)
    result, plan = filled(tensors, keras.Sequential([keras.Input((3,)), *layers]))
    np.testing.assert_allclose(result(x), y, atol=1e-5)
    assert "grow apart in training" in str(plan)


def test_names_that_count_from_another_start_pair_by_their_order():
    x, tensors = drawn(2, 3), {"fc1.weight": drawn(3, 3), "fc2.weight": -drawn(3, 3).T.copy()}
    layers = [L.Dense(3, "tanh", use_bias=False, name=f"fc{number}") for number in range(2)]
    result, _ = filled(tensors, keras.Sequential([keras.Input((3,)), *layers]))
    wanted = np.tanh(np.tanh(x @ tensors["fc1.weight"].T) @ tensors["fc2.weight"].T)
    np.testing.assert_allclose(result(x), wanted, atol=1e-5)
