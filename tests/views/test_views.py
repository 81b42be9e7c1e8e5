import json
import re
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from keras import layers as L
from models import chain, opened, write_weights

from keras_file_editor import KerasFileEditor, KerasFileError
from keras_file_editor.cli import run

SHAPES = [
    (),
    (0, 3),
    (70_001,),
    (50_000, 8),
    (2, 600_000),
    (3, 3, 300, 200),
    (64, 4, 16),
    (4, 16, 64),
    (3, 3, 3, 4, 6),
    (40, 30, 2, 2),
]


def editor_of(**tensors):
    return KerasFileEditor(write_weights("m.weights.h5", {f"{k}/0": v for k, v in tensors.items()}))


def test_statistics_match_numpy_and_flag_what_is_not_finite(capsys):
    values = np.random.default_rng(0).normal(1e4, 2, 200_000).astype("float32")
    values[:5] = [np.nan, np.inf, -np.inf, 0, 0]
    editor_of(a=values, b=np.int8([3, -1, 3])).summary(stats=True)
    assert "!! 1 NaN, 2 Inf !!" in capsys.readouterr().out
    run(["summary", "m.weights.h5", "--stats", "--json"])
    a, b = (
        child["weights"][0]["statistics"]
        for child in json.loads(capsys.readouterr().out)["tree"]["children"]
    )
    finite = values[3:].astype("float64")
    wanted = {
        "min": 0,
        "max": finite.max(),
        "mean": finite.mean(),
        "std": finite.std(),
        "sparsity": 1e-5,
    }
    assert a == pytest.approx({**wanted, "nan": 1, "inf": 2, "unique": None})
    assert b["unique"] == [-1, 3]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shrinking_hides_no_outlier_and_no_nan(shape):
    values = np.zeros(shape, "float32")
    values.flat[values.size - 1 :] = -7
    values.flat[: values.size // 3 : 10**9] = np.nan
    images = editor_of(a=values).plot("a/0").axes[0].images
    assert len(images) == min(values.size, 2)
    if images:
        assert (images[0].get_array().min(), images[0].get_clim()) == (-7, (-7, 7))


def test_plotting_a_large_tensor_holds_little_of_it():
    editor = editor_of(a=np.ones((4000, 4000), "float32"), b=1)
    editor.plot("b")
    tracemalloc.start()
    editor.plot("a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < editor.weights["a/0"].nbytes / 4


def test_every_picture_is_written_whatever_the_names():
    editor = editor_of(
        **{"$\\frac{$": np.eye(3), "words": ["a"], "nan": [np.nan], "flat": np.ones(4, "int8")}
    )
    editor.summary(heatmaps="sheet.pdf")
    assert Path("sheet.pdf").read_bytes().startswith(b"%PDF")
    write_weights("other.weights.h5", {"flat/0": np.zeros(4, "int8")})
    for words in (
        "summary m.weights.h5 --heatmaps",
        "plot m.weights.h5 -o",
        "plot m.weights.h5 nan -o",
        "plot m.weights.h5 --diff other.weights.h5 -o",
    ):
        assert run([*words.split(), "out.png"]) == 0
        assert Path("out.png").read_bytes().startswith(b"\x89PNG")
        Path("out.png").unlink()


def test_exports_read_back_equal():
    idx2numpy = pytest.importorskip("idx2numpy")
    editor = editor_of(a=np.arange(6, dtype="int64").reshape(2, 3), words=["é"], huge=[2**40])
    editor.add_object("half", {"0": np.array([1.5, -2], ml_dtypes.bfloat16)})
    editor.export("all.npz")
    assert np.load("all.npz")["half/0"].tolist() == [1.5, -2]
    assert np.load("all.npz")["words/0"].tolist() == ["é".encode()]
    editor.export("a.idx", "a")
    assert idx2numpy.convert_from_file("a.idx").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert [np.load(path).shape for path in editor.export("each.npy", "h*")] == [(1,), (2,)]
    with pytest.raises(KerasFileError, match="int32 cannot hold"):
        editor.export("huge.idx", "huge")


def test_the_summary_is_in_the_models_order_and_counts_what_it_leaves_out(capsys):
    layers = [L.Dense(2, name="first"), L.ReLU(name="bend"), L.BatchNormalization(name="second")]
    editor = opened(chain((4,), *layers))

    def listed(*arguments, **options):
        editor.summary(*arguments, **options)
        printed = capsys.readouterr().out
        return re.findall("first|bend|second", printed), printed

    names, printed = listed()
    assert names == ["first", "second"]
    assert "2 layers without weights" in printed
    assert listed(weightless=True)[0][:3] == listed("*")[0] == ["first", "bend", "second"]
    run(["summary", "m.keras", "--json"])
    assert "bend" in capsys.readouterr().out


def test_a_histograms_statistics_stay_inside_the_figure():
    figure = editor_of(a=np.array([-1.2345e-30, -5.4321e-20])).plot("a/0")
    figure.canvas.draw()
    assert all(axes.title.get_window_extent().x1 < figure.bbox.x1 for axes in figure.axes)


def test_a_diff_says_where_a_nan_is():
    other = write_weights("b.weights.h5", {"a/0": np.array([[1, np.nan], [np.inf, np.inf]])})
    printed = str(editor_of(a=np.ones((2, 2))).diff(other))
    assert "1 NaN at [0, 1] in b.weights.h5, 2 Inf, the first at [1, 0] in b.weights.h5" in printed


def test_a_report_of_a_diff_outlives_the_second_file():
    editor = editor_of(a=np.ones(2))
    editor.diff(write_weights("b.weights.h5", {"a/0": np.array([np.nan, 1])}))
    Path("b.weights.h5").unlink()
    editor.to_html("report.html")
    assert "1 NaN at [0] in b.weights.h5" in Path("report.html").read_text()
