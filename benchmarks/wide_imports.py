"""Imports one model from each of many PyTorch families, with random weights.

    python benchmarks/wide_imports.py [WORD ...]

It needs torch, torchvision, timm and transformers. Each saved result is loaded in stock Keras,
and compared with the module on a new batch.
"""

import collections
import contextlib
import functools
import io
import os
import sys
import tempfile
import time
import warnings

os.environ.setdefault("KERAS_BACKEND", "torch")

import keras
import numpy as np
import torch

from keras_file_editor import KerasFileEditor, KerasFileError

TORCHVISION = """
    alexnet convnext_tiny densenet121 efficientnet_b0 googlenet inception_v3 maxvit_t mnasnet0_5
    mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18 shufflenet_v2_x0_5 squeezenet1_1 swin_t
    vgg11 vit_b_32
"""
TIMM = """
    test_resnet test_efficientnet test_byobnet test_convnext test_vit test_nfnet test_mambaout
    ghostnet_050 lcnet_035 mobilenetv4_conv_small_035 repvgg_a0 dla46_c mobilevit_xxs
    edgenext_xx_small poolformer_s12 pvt_v2_b0 resmlp_12_224 gmlp_ti16_224 levit_128s
    xcit_nano_12_p16_224 starnet_s050 convnextv2_atto
"""
TRANSFORMERS = "Bert Roberta DistilBert Albert Electra GPT2 GPTNeoX Llama Qwen2 OPT DebertaV2 MPNet"
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}


def of_images(net, side):
    return net, (lambda batch, _: (torch.randn(batch, 3, side, side),)), None


def from_torchvision(name):
    import torchvision

    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    side = {"inception_v3": 96, "maxvit_t": 224, "vit_b_32": 224}.get(name, 64)
    return of_images(torchvision.models.get_model(name, num_classes=5, **options), side)


def from_timm(name):
    import timm

    net = timm.create_model(name, num_classes=5)
    is_fixed = net.pretrained_cfg.get("fixed_input_size")
    return of_images(net, net.pretrained_cfg["input_size"][-1] if is_fixed else 64)


class HiddenStates(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask)[0]


def from_transformers(name):
    import transformers

    more = {"intermediate_size": 48, "num_key_value_heads": 2, "use_cache": False}
    config = getattr(transformers, f"{name}Config")(**TINY, **more)

    def draw(batch, length):
        mask = torch.ones(batch, length, dtype=torch.int64)
        mask[0, -2:] = 0
        return torch.randint(3, 99, (batch, length)), mask

    return HiddenStates(transformers.AutoModel.from_config(config)), draw, ((None, None),) * 2


def outcome_of(make, folder):
    torch.manual_seed(0)
    net, draw, shapes = make()
    net.eval()
    try:
        with KerasFileEditor.from_torch(net, draw(2, 7), shapes=shapes) as editor:
            editor.repair()
            editor.save(f"{folder}/model.keras")
    except KerasFileError as error:
        return "refused", " ".join(error.reason.split())[:400]
    model, inputs = keras.saving.load_model(f"{folder}/model.keras"), draw(3, 12)
    with torch.no_grad():
        wanted = net(*inputs).numpy()
    arrays = [each.numpy() for each in inputs]
    got = model.predict_on_batch(arrays if arrays[1:] else arrays[0])
    is_right = np.abs(got - wanted).max() <= 1e-3 * np.abs(wanted).max()
    counts = collections.Counter(type(each).__name__ for each in model.operations)
    details = f"{counts.total()} calls, {counts['MultiHeadAttention']} attention layers"
    return ("right" if is_right else "WRONG"), details


def main(words):
    warnings.simplefilter("ignore")
    sources = {from_transformers: TRANSFORMERS, from_timm: TIMM, from_torchvision: TORCHVISION}
    counts = collections.Counter()
    for source, names in sources.items():
        for name in names.split():
            label, start = f"{source.__name__[5:]}/{name}", time.perf_counter()
            if words and not any(word in label for word in words):
                continue
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
                try:
                    outcome, details = outcome_of(functools.partial(source, name), folder)
                except Exception as error:
                    outcome, details = "CRASHED", repr(error)[:300]
            counts[outcome] += 1
            print(outcome, label, f"{time.perf_counter() - start:.0f} s:", details, flush=True)
    print(dict(counts))
    return int(bool(counts["WRONG"] or counts["CRASHED"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
