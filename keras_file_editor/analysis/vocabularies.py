"""A lookup layer's vocabulary, which Keras keeps beside the weights as text."""

from __future__ import annotations

import itertools
import locale
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.blob import blob_bytes
from ..model import layer_facts
from ..model.checkpoint import Checkpoint, Node
from ..model.placement import placed_layers
from .findings import Finding

_FILE = "vocabulary.txt"


@dataclass(frozen=True)
class Vocabulary:
    """A lookup layer's words, without the tokens for padding and for unknown words.

    Attributes:
        words: None if the layer has none yet.
        is_given: Whether they are an argument of the layer. If not, they were adapted, and are
            stored beside the weights.
    """

    words: tuple[str, ...] | None
    is_given: bool

    def __repr__(self) -> str:
        return (
            f"<{len(self.words or ())} words, {hash(self.words)}>" if self.is_given else "adapted"
        )

    def first_change_on_loading(self, wanted: Vocabulary) -> tuple[int, Any, Any] | None:
        """(its number, the saved word, the model's) for the first word that will not be as saved.

        Keras loads an adapted vocabulary into the model, unless the model was given its own.
        """
        if self.words is None or wanted.words is None or not (self.is_given or wanted.is_given):
            return None
        for number, (old, new) in enumerate(itertools.zip_longest(self.words, wanted.words)):
            if old != new:
                return number, old, new
        return None


def vocabulary_of(settings: Mapping[str, Any], node: Node | None) -> Vocabulary:
    """`settings` are the layer's, with arrays as lists, and `node` is where it is stored."""
    given = settings.get("vocabulary")
    if isinstance(given, str):
        return Vocabulary((f"the words in {given}",), is_given=True)
    if given is None:
        files = [
            inner.assets[_FILE] for _, inner in (node or Node()).walk() if _FILE in inner.assets
        ]
        if not files:
            return Vocabulary(None, is_given=False)
        # `misread` reports a file in another encoding.
        words = blob_bytes(files[0]).decode(errors="replace").replace("\r\n", "\n").split("\n")
    else:
        words = [str(word) for word in given]
    special = {str(settings.get("mask_token", "")), str(settings.get("oov_token", "[UNK]"))}
    return Vocabulary(tuple(itertools.dropwhile(special.__contains__, words)), given is not None)


def _listed(value: Any) -> list[Any] | None:
    """A config has an array as a list, or wrapped with its dtype."""
    if isinstance(value, dict):
        value = value.get("config", {}).get("value")
    return value if isinstance(value, list) and value else None


def as_assets(settings: Mapping[str, Any]) -> dict[str, bytes]:
    """The file that gives a lookup layer the vocabulary in these settings. Empty if there is none.

    Keras adds the tokens for padding and for unknown words where the file lacks them.
    """
    words = _listed(settings.get("vocabulary"))
    return {_FILE: "\n".join(map(str, words)).encode()} if words else {}


def idf_weights(settings: Mapping[str, Any]) -> np.ndarray | None:
    """One for each token. As in Keras, a token for unknown words gets the mean of the others'."""
    weights, words = _listed(settings.get("idf_weights")), _listed(settings.get("vocabulary"))
    if not weights or not words:
        return None
    has_unknown = str(words[0]) == str(settings.get("oov_token", "[UNK]"))
    front = [] if has_unknown else [np.mean(weights)] * settings.get("num_oov_indices", 1)
    size = settings.get("max_tokens") if settings.get("pad_to_max_tokens") else None
    listed = [*front, *weights]
    return np.array([*listed, *[0] * ((size or 0) - len(listed))], "float32")


def _decoded(data: bytes, encoding: str) -> str | None:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return None


def misread(root: Node) -> Iterator[Finding]:
    """Keras writes and reads a vocabulary in the locale's encoding, whichever that is."""
    encoding = locale.getpreferredencoding(False)
    for path, node in root.walk():
        if _FILE not in node.assets or path.endswith("/_lookup_layer"):
            continue
        data = blob_bytes(node.assets[_FILE])
        here, as_utf8 = _decoded(data, encoding), _decoded(data, "utf-8")
        if as_utf8 is not None and here != as_utf8:
            message = f"its vocabulary is UTF-8, and Keras would read it as {encoding} here."
            yield Finding("unreadable", path, message, "run Python with PYTHONUTF8=1", node.name)
        elif here is None:
            message = f"its vocabulary is not {encoding}, which Keras would read it as here."
            fix = (
                f"save the model as a folder, and convert each {_FILE} in it to {encoding}; "
                "on Windows, Keras usually writes cp1252"
            )
            yield Finding("unreadable", path, message, fix, node.name)


def lacking(checkpoint: Checkpoint) -> list[str]:
    """The paths of the config's lookup layers that have a vocabulary in neither place."""
    if checkpoint.config is None or not any(
        kind.encode() in checkpoint.config.data for kind in layer_facts.LOOKUPS
    ):
        return []
    return [
        path
        for path, (layer, _, _) in placed_layers(checkpoint.architecture).items()
        if layer.class_name in layer_facts.LOOKUPS
        and layer.settings.get("vocabulary") is None
        and not any(node.assets for _, node in (checkpoint.root.get(path) or Node()).walk())
    ]
