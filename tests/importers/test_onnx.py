"""ONNX files into Keras. onnxruntime is the oracle, on inputs that the repair has not seen."""

import collections
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_file_editor import KerasFileEditor, KerasFileError, Plan, RepairError, cli

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def written(text, opset=18, **weights):
    """Saves a graph in ONNX's text form. A weight is given by its shape, or as an array."""
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "mine" : 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    random = np.random.default_rng(0)
    for name, given in weights.items():
        array = random.normal(0, 0.5, given).astype("float32") if type(given) is tuple else given
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, "m.onnx")
    return model


def drawn(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype("float32")


def in_onnxruntime(*inputs):
    session = onnxruntime.InferenceSession("m.onnx")
    return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs)})


def imported(editor=None, **options):
    editor = editor or KerasFileEditor("m.onnx")
    assert editor.repair(**options).proof == "run"
    editor.save("m.keras")
    return keras.saving.load_model("m.keras")


def assert_agrees(model, *inputs, tolerance=1e-4):
    got = keras.tree.flatten(model.predict_on_batch(list(inputs) if inputs[1:] else inputs[0]))
    for ours, theirs in zip(got, in_onnxruntime(*inputs), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max())


def classes_in(model):
    return collections.Counter(type(each).__name__ for each in model.operations[1:])


def write_classifier():
    text = """(float[n, 3, 6, 4] image) => (float[n, 2] scores) {
        a = Conv <pads = [1, 1, 1, 1]> (image, kernel, bias)
        b = BatchNormalization (a, gamma, beta, mean, variance)
        c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
        d = Flatten (c)
        e = Gemm <transB = 1> (d, matrix)
        scores = Softmax (e)
    }"""
    vectors = dict.fromkeys(("bias", "gamma", "beta", "mean"), (20,))
    variance = np.linspace(0.5, 2, 20, dtype="float32")
    return written(text, kernel=(20, 3, 3, 3), matrix=(2, 120), variance=variance, **vectors)


@pytest.mark.beyond_numpy
def test_a_classifier_is_what_a_person_would_write_and_trains():
    write_classifier()
    model = imported()
    assert_agrees(model, drawn(5, 3, 6, 4))
    wanted = ["Permute", "Conv2D", "BatchNormalization", "MaxPooling2D", "Flatten", "Dense"]
    assert list(classes_in(model).elements()) == wanted
    assert (model.inputs[0].name, model.output_names) == ("image", ["scores"])
    model.compile("sgd", "sparse_categorical_crossentropy")
    losses = [model.train_on_batch(drawn(8, 3, 6, 4), np.arange(8) % 2) for _ in range(3)]
    assert losses[-1] < losses[0]


def test_the_channels_go_last_at_both_ends():
    written(
        """(float[n, 2, h, w] x) => (float[n, 2, h, w] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, kernel)
            y = Add (a, x)
        }""",
        kernel=(2, 2, 3, 3),
    )
    editor = KerasFileEditor("m.onnx")
    editor.repair()
    assert "the input 'x' and the output 'y'" in editor.to_channels_last().reason
    editor.save("m.keras")
    model, x = keras.saving.load_model("m.keras"), drawn(2, 2, 5, 7)
    assert classes_in(model) == {"Conv2D": 1, "Add": 1}
    got = model.predict_on_batch(np.moveaxis(x, 1, -1))
    np.testing.assert_allclose(np.moveaxis(got, -1, 1), in_onnxruntime(x)[0], atol=1e-5)


def test_the_weights_go_into_a_model_with_its_channels_last():
    write_classifier()
    layers = keras.layers
    mine = keras.Sequential([keras.Input((6, 4, 3)), layers.Conv2D(20, 3, padding="same")])
    for layer in layers.BatchNormalization(), layers.MaxPooling2D(), layers.Flatten():
        mine.add(layer)
    mine.add(layers.Dense(2, "softmax", use_bias=False))
    model, x = imported(reference_model=mine), drawn(3, 3, 6, 4)
    got = model.predict_on_batch(np.moveaxis(x, 1, -1))
    np.testing.assert_allclose(got, in_onnxruntime(x)[0], atol=1e-5)


WINDOWS = {
    "a stride beside a dilation": "Conv <strides = [2, 2], dilations = [2, 2]> (x, kernel)",
    "more padding in front": 'Conv <auto_pad = "SAME_LOWER"> (x, even)',
    "a transposed convolution": "ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 1], "
    "output_padding = [1, 1]> (x, kernel)",
    "rounding up": "MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (x)",
    "an average without its padding": "AveragePool <kernel_shape = [3, 3], strides = [2, 2], "
    "pads = [1, 1, 1, 1]> (x)",
    "as tf2onnx resizes": 'Resize <mode = "nearest", nearest_mode = "floor", '
    'coordinate_transformation_mode = "tf_half_pixel_for_nn"> (x, , scales)',
    "capital letters": 'Einsum <equation = "BCHW,BCHV->BCWV"> (x, x)',
    "corners that align": 'Resize <mode = "linear", coordinate_transformation_mode = '
    '"align_corners"> (x, , scales)',
}


@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_is_right_at_odd_and_even_sizes(name):
    text = f"(float[n, 2, h, w] x) => (float[n, 2, a, b] y) {{ y = {WINDOWS[name]} }}"
    written(text, kernel=(2, 2, 3, 3), even=(2, 2, 2, 4), scales=np.float32([1, 1, 1.5, 2]))
    assert_agrees(imported(), drawn(2, 2, 9, 6))


@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_layer_keeps_its_lengths_and_states(kind, direction):
    count, width = 1 + (direction == "bidirectional"), 3 * {"LSTM": 4, "GRU": 3}[kind]
    written(
        f"""(float[n, 5, 2] x, int32[n] lengths) => (float[5, d, n, 3] y, float[d, n, 3] h) {{
            steps = Transpose <perm = [1, 0, 2]> (x)
            y, h = {kind} <hidden_size = 3, direction = "{direction}"> (steps, w, r, b, lengths)
        }}""",
        w=(count, width, 2),
        r=(count, width, 3),
        b=(count, 2 * width),
    )
    model = imported()
    assert_agrees(model, drawn(3, 5, 2), np.int32([5, 1, 3]))
    assert classes_in(model)["Bidirectional" if count == 2 else kind] == 1


def test_attention_with_a_mask_becomes_the_layer():
    written(
        """(float[n, t, 8] x, int64[n, t] mask) => (float[n, t, 8] y) {
            q0 = MatMul (x, wq)  q1 = Reshape (q0, heads)  q = Transpose <perm = [0, 2, 1, 3]> (q1)
            k0 = MatMul (x, wk)  k1 = Reshape (k0, heads)  k = Transpose <perm = [0, 2, 3, 1]> (k1)
            v0 = MatMul (x, wv)  v1 = Reshape (v0, heads)  v = Transpose <perm = [0, 2, 1, 3]> (v1)
            m0 = Unsqueeze (mask, axes)  m1 = Cast <to = 1> (m0)  m2 = Sub (one, m1)
            m = Mul (m2, low)
            s0 = MatMul (q, k)  s1 = Add (s0, m)  s = Softmax (s1)
            o0 = MatMul (s, v)  o1 = Transpose <perm = [0, 2, 1, 3]> (o0)  o = Reshape (o1, joined)
            y = MatMul (o, wo)
        }""",
        **dict.fromkeys(("wq", "wk", "wv", "wo"), (8, 8)),
        heads=[0, 0, 2, 4],
        joined=[0, 0, 8],
        axes=[1, 2],
        one=np.float32(1),
        low=np.float32(-1e9),
    )
    model = imported()
    assert_agrees(model, drawn(2, 4, 8), np.int64([[1, 1, 0, 0], [0, 1, 1, 1]]))
    assert classes_in(model)["MultiHeadAttention"] == 1 and "Dense" not in classes_in(model)


def test_a_softmax_before_opset_13_spans_all_later_axes():
    written("(float[n, 2, 3] x) => (float[n, 2, 3] y) { y = Softmax <axis = 1> (x) }", opset=11)
    assert_agrees(imported(), drawn(2, 2, 3))


def test_whole_numbers_are_divided_towards_zero_and_never_rounded():
    written("(int32[n, 3] x) => (int32[n, 3] y) { y = Div (x, two) }", two=np.int32(2))
    assert imported().predict_on_batch(np.int32([[-7, 7, 2**30 + 3]])).tolist() == [
        [-3, 3, 2**29 + 1]
    ]


@pytest.mark.parametrize("mode", ["dynamic", "static"])
def test_a_quantized_model_needs_consent(mode):
    from onnxruntime import quantization

    text = (
        "(float[n, 8] x) => (float[n, 9] y) { a = MatMul (x, v)  b = Relu (a)  y = MatMul (b, w) }"
    )
    written(text, v=(8, 16), w=(16, 9))
    Path("m.onnx").rename("floats.onnx")
    if mode == "dynamic":
        quantization.quantize_dynamic("floats.onnx", "m.onnx")
    else:
        batches = iter([{"x": drawn(64, 8)}])
        reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
        quantization.quantize_static("floats.onnx", "m.onnx", reader)
    with pytest.raises(RepairError) as refused:
        KerasFileEditor("m.onnx").repair()
    assert refused.value.allow == ("cast",)
    model = imported(allow="cast")
    assert_agrees(model, drawn(4, 8), tolerance=0.05)
    assert classes_in(model)["Dense"] == 2


def test_unknown_operators_are_named_together_with_the_cut_that_works(capsys):
    text = """(float[n, 4] x) => (float[n, 4] y) {
        hidden = MatMul (x, w)  a = mine.First (hidden)  y = mine.Second (a)
    }"""
    written(text, w=(4, 4))
    editor = KerasFileEditor("m.onnx")
    with pytest.raises(
        RepairError, match=r"(?s)mine.First, mine.Second.*extract\(outputs=\['hidden'\]\)"
    ):
        editor.repair()
    editor.extract(outputs=["hidden"])
    model = imported(editor)
    editor.history.save("plan.json")
    KerasFileEditor("m.onnx").apply(Plan.load("plan.json"))
    assert cli.run(["edit", "m.onnx", "--extract-outputs", "hidden", "-o", "cut.keras"]) == 0
    written("(float[n, 4] x) => (float[n, 4] y) { y = MatMul (x, w) }", w=(4, 4))
    assert_agrees(model, drawn(2, 4))
    assert_agrees(keras.saving.load_model("cut.keras"), drawn(2, 4))


def test_a_graph_that_works_for_one_sample_takes_one_sample():
    written("(float[n, 2, 3] x) => (float[1, 6] y) { y = Reshape (x, shape) }", shape=[1, 6])
    assert imported().input_shape == (1, 2, 3)


def test_a_long_chain_loads():
    steps = " ".join(f"x{n + 1} = {('Sin', 'Neg')[n % 2]} (x{n})" for n in range(1200))
    written(f"(float[n, 3] x0) => (float[n, 3] x1200) {{ {steps} }}")
    got = imported()(drawn(2, 3))
    np.testing.assert_allclose(
        keras.ops.convert_to_numpy(got), in_onnxruntime(drawn(2, 3))[0], atol=1e-5
    )


def test_a_huge_tensor_is_refused_before_anything_runs():
    text = "(float[n, 1] x) => (float[a, b] y) { y = Expand (x, shape) }"
    written(text, shape=[100_000, 100_000])
    with pytest.raises(KerasFileError, match="over the limit"):
        KerasFileEditor("m.onnx").repair()


def test_external_data_is_read_only_from_beside_the_model():
    model = write_classifier()
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data")
    assert_agrees(imported(), drawn(2, 3, 6, 4))
    Path("m.data").write_bytes(Path("m.data").read_bytes()[:100])
    with pytest.raises(KerasFileError, match="truncated"):
        KerasFileEditor("m.onnx")
    Path("m.data").unlink()
    with pytest.raises(KerasFileError, match="missing"):
        KerasFileEditor("m.onnx")
    Path("m.onnx").write_bytes(Path("m.onnx").read_bytes().replace(b"m.data", b"../m.d"))
    with pytest.raises(KerasFileError, match="outside its own folder"):
        KerasFileEditor("m.onnx")


def test_a_truncated_file_is_called_that():
    write_classifier()
    Path("m.onnx").write_bytes(Path("m.onnx").read_bytes()[:900])
    with pytest.raises(KerasFileError, match="truncated"):
        KerasFileEditor("m.onnx")


def test_it_can_be_looked_at_and_run_like_any_export(capsys):
    write_classifier()
    editor, x = KerasFileEditor("m.onnx"), drawn(1, 3, 6, 4)
    editor.summary()
    editor.ls()
    assert "MaxPool" in capsys.readouterr().out
    assert "Gemm" in editor.to_dot() and editor.weights["kernel"].shape == (20, 3, 3, 3)
    (path,) = editor.snap("scores", x, "out", format="npy").values()
    np.testing.assert_allclose(np.load(path), in_onnxruntime(x)[0], atol=1e-6)
    imported()
    assert KerasFileEditor("m.keras").verify("m.onnx").ok


def test_a_keras_model_goes_to_onnx():
    pytest.importorskip(
        {"torch": "onnxscript", "jax": "jax2onnx"}.get(keras.backend.backend(), "tf2onnx")
    )
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "tanh")])
    model.save("own.keras")
    assert cli.run(["convert", "own.keras", "-o", "m.onnx"]) == 0
    assert_agrees(model, drawn(3, 4))


def test_a_quantized_input_is_clipped_to_its_range():
    text = """(float[n, 3] x) => (float[n, 3] y) {
        q = QuantizeLinear (x, step, zero)
        y = DequantizeLinear (q, step, zero)
    }"""
    written(text, step=np.float32(6 / 255), zero=np.uint8(0))
    assert_agrees(imported(allow="cast"), np.float32([[-3, 1, 50]]), tolerance=0.01)


@pytest.mark.parametrize(("dtype", "words"), [("int64", "in 32 bits"), ("double", "in float64")])
def test_an_input_that_needs_64_bits_is_named(dtype, words):
    written(f"({dtype}[n, 1] time) => (float[n, 1] y) {{ y = Cast <to = 1> (time) }}")
    assert words in str(KerasFileEditor("m.onnx").repair())


def test_a_backward_slice_with_a_step():
    text = "(float[n, t] x) => (float[n, s] y) { y = Slice (x, start, stop, axis, step) }"
    bounds = {"start": -2, "stop": -(2**62), "axis": 1, "step": -2}
    written(text, **{name: np.int64([value]) for name, value in bounds.items()})
    model = imported()
    for length in 1, 2, 5, 6:
        assert_agrees(model, drawn(2, length))


def test_a_scan_becomes_a_recurrent_layer():
    text = """(float[n, t, 3] x, float[n, 2] start) => (float[n, 2] last, float[n, t, 2] all) {
        last, all = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
            body = step (float[n, 2] h, float[n, 3] item) => (float[n, 2] new, float[n, 2] out) {
                a = MatMul (item, kernel)
                b = Gemm (h, loop, a)
                new = Tanh (b)
                out = Identity (new)
            }> (start, x)
    }"""
    written(text, kernel=(3, 2), loop=(2, 2))
    model = imported()
    assert classes_in(model)["SimpleRNN"] == 1
    assert_agrees(model, drawn(2, 5, 3), drawn(2, 2))


def test_a_loop_that_says_itself_when_it_ends():
    text = """(float[n, t, 3] x) => (float[t, n, 3] all) {
        count = Shape <start = 1, end = 2> (x)
        steps = Squeeze (count)
        first = ReduceMean <keepdims = 0> (x, axis)
        last, all = Loop <body = step (int64 i, bool go, float[n, 3] h)
            => (bool more, float[n, 3] new, float[n, 3] out) {
                item = Gather <axis = 1> (x, i)
                a = MatMul (item, kernel)
                b = Gemm (h, loop, a)
                new = Relu (b)
                out = Neg (new)
                one = Constant <value = int64 {1}> ()
                done = Add (i, one)
                more = Less (done, steps)
            }> ("", yes, first)
    }"""
    written(text, kernel=(3, 3), loop=(3, 3), axis=np.int64([1]), yes=np.bool_(True))
    assert_agrees(imported(), drawn(2, 5, 3))


def test_an_if_before_and_after_its_condition_is_bound():
    text = """(float[n, 3] x, float[n, 1] mood) => (float[n, 3] y) {
        total = ReduceSum <keepdims = 0> (mood)
        is_up = Greater (total, zero)
        y = If <
            then_branch = up () => (float[n, 3] z) {
                k = Constant <value = float {2}> ()
                z = Mul (x, k)
            },
            else_branch = down () => (float[n, 3] z) {
                k = Constant <value = float {3}> ()
                z = Add (x, k)
            }
        > (is_up)
    }"""
    written(text, zero=np.float32(0))
    model, x, ones = imported(), drawn(2, 3), np.ones((2, 1), "float32")
    assert_agrees(model, x, ones)
    assert_agrees(model, x, -ones)
    for path in "m.onnx", "m.keras":
        editor = KerasFileEditor(path)
        editor.bind_input("mood", -1)
        editor.repair()
        editor.save("bound.keras")
        np.testing.assert_allclose(
            keras.saving.load_model("bound.keras").predict_on_batch(x), x + 3
        )


def test_a_compiler_does_not_round_an_epsilon_away():
    text = """(float[n, 1] x) => (float[n, 1] y) {
        p = Sigmoid (x)
        q = Sub (one, p)
        r = Add (q, epsilon)
        y = Log (r)
    }"""
    written(text, one=np.float32(1), epsilon=np.float32(1e-8))
    assert_agrees(imported(), np.float32([[40], [0], [-3]]))


@pytest.mark.parametrize("length", [10, 11])
def test_a_length_that_the_exporter_wrote_into_a_reshape_is_fixed(length):
    text = """(float[n, steps, 4] x) => (float[n, m, 2] y) {
        heads = Reshape (x, target)
        y = MatMul (heads, kernel)
    }"""
    written(text, target=np.int64([0, length, 4]), kernel=(4, 2))
    model = imported()
    assert model.input_shape == (None, length, 4)
    assert_agrees(model, drawn(3, length, 4))


def test_a_loop_that_compares_its_counter_in_floats():
    text = """(float[n, 3] x) => (float[n, 3] y) {
        sizes = Shape (x)
        count = Gather (sizes, zero)
        limit = Cast <to = 1> (count)
        starts = Less (none, limit)
        y = Loop (count, starts) <body = step (int64 i, bool on) => (bool more, float[3] row) {
            item = Gather (x, i)
            row = Tanh (item)
            next = Add (i, one)
            as_float = Cast <to = 1> (next)
            more = Less (as_float, limit)
        }>
    }"""
    written(text, zero=np.int64(0), one=np.int64(1), none=np.float32(0))
    assert_agrees(imported(), drawn(5, 3))


def test_only_the_input_with_a_written_length_is_fixed():
    text = """(float[n, a, 4] x, float[n, b, 4] keys) => (float[n, a, 7] y) {
        fixed = Reshape (keys, target)
        turned = Transpose <perm = [0, 2, 1]> (fixed)
        y = MatMul (x, turned)
    }"""
    written(text, target=np.int64([0, 7, 4]))
    model = imported()
    assert model.input_shape == [(None, None, 4), (None, 7, 4)]
    assert_agrees(model, drawn(3, 5, 4), drawn(3, 7, 4))


def test_a_product_in_64_bits_is_named():
    text = """(int32[n, 2] x) => (int64[n, 2] y) {
        wide = Cast <to = 7> (x)
        y = Mul (wide, factor)
    }"""
    written(text, factor=np.int64(1_000_003))
    assert "passes 2**31" in str(KerasFileEditor("m.onnx").plan_repair())


def test_a_batch_that_is_sorted_and_put_back():
    text = """(float[n, 3] x, int64[n] lengths) => (float[n, 3] sorted, float[n, 3] back) {
        count = Shape (lengths)
        longest, order = TopK (lengths, count)
        sorted = Gather (x, order)
        size = Squeeze (count)
        places = Range (zero, size, one)
        inverse = ScatterElements (order, order, places)
        back = Gather (sorted, inverse)
    }"""
    written(text, zero=np.int64(0), one=np.int64(1))
    assert_agrees(imported(), drawn(5, 3), np.int64([2, 7, 2, 9, 1]))


def test_a_resize_on_pytorchs_old_grid_takes_the_first_pixel_if_it_makes_only_one():
    text = """(float[n, 1, h, w] x) => (float[n, 1, a, b] y) {
        y = Resize <mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel">
            (x, , by)
    }"""
    written(text, by=np.float32([1, 1, 0.5, 0.5]))
    model = imported()
    assert_agrees(model, drawn(2, 1, 2, 6))
    assert_agrees(model, drawn(1, 1, 5, 3))


def test_equal_parameters_that_pytorch_stored_once_train_apart():
    text = """(float[n, 4] x) => (float[n, 4] y) {
        second = Identity (first)
        a = MatMul (x, first)
        b = Tanh (a)
        y = MatMul (b, second)
    }"""
    model = written(text, first=(4, 4))
    model.producer_name = "pytorch"
    onnx.save(model, "m.onnx")
    model = imported()
    assert len(model.trainable_weights) == 2
    assert_agrees(model, drawn(3, 4))


def test_the_top_scores_of_a_gate_are_spread_over_all_experts():
    text = """(float[n, 4] x) => (float[n, 5] y) {
        scores = MatMul (x, kernel)
        best, places = TopK (scores, two)
        shares = Softmax (best)
        zeros = Sub (scores, scores)
        y = ScatterElements <axis = 1> (zeros, places, shares)
    }"""
    written(text, kernel=(4, 5), two=np.int64([2]))
    model = imported()
    assert_agrees(model, drawn(3, 4))
    assert_agrees(model, drawn(1, 4))


def test_a_loop_whose_mask_is_two_products_is_a_recurrent_layer():
    text = """(float[n, t, 3] x) => (float[n, 3] y) {
        steps = Transpose <perm = [1, 0, 2]> (x)
        sizes = Shape (steps)
        count = Gather (sizes, zero)
        start = Gather (steps, zero)
        y = Loop (count, yes, start) <body = step (int64 i, bool on, float[n, 3] h)
                                           => (bool more, float[n, 3] next) {
            more = Identity (on)
            item = Gather (steps, i)
            total = ReduceSum (item, last)
            is_real = Greater (total, none)
            is_padding = Not (is_real)
            real = Cast <to = 1> (is_real)
            padding = Cast <to = 1> (is_padding)
            of_input = MatMul (item, kernel)
            of_state = MatMul (h, recurrent)
            both = Add (of_input, of_state)
            new = Tanh (both)
            taken = Mul (real, new)
            kept = Mul (h, padding)
            next = Add (taken, kept)
        }>
    }"""
    constants = {"zero": np.int64(0), "last": np.int64([1]), "none": np.float32(0), "yes": np.True_}
    written(text, **constants, kernel=(3, 3), recurrent=(3, 3))
    model = imported()
    assert any(isinstance(layer, keras.layers.SimpleRNN) for layer in model.layers)
    assert_agrees(model, drawn(4, 6, 3))


def test_a_head_that_is_a_transposed_copy_of_the_embedding_is_named():
    text = """(int64[n, 4] ids) => (float[n, 4, 9] y) {
        rows = Gather (table, ids)
        y = MatMul (rows, head)
    }"""
    table = drawn(9, 3)
    written(text, table=table, head=table.T.copy())
    assert "uses 'table' in several places" in str(KerasFileEditor("m.onnx").repair())


def test_the_depth_of_a_one_hot_may_be_a_vector():
    text = "(int64[n] ids) => (float[n, 5] y) { y = OneHot (ids, depth, values) }"
    written(text, depth=np.int64([5]), values=np.float32([0, 1]))
    assert_agrees(imported(), np.int64([1, 4, 0]))
