"""Finding objects and weights by the words that users give."""

import difflib
import fnmatch
import functools
from collections.abc import Iterable, Iterator, Mapping

from ..base import names
from ..base.errors import KerasFileError
from ..tensors.tensor import Tensor
from .checkpoint import Checkpoint, Node, Weight


class TensorsByPath(Mapping[str, Tensor]):
    """A tree's tensors. Looking one up does not walk the tree, so it is cheap after each edit."""

    def __init__(self, root: Node) -> None:
        self._root = root

    @functools.cached_property
    def _all(self) -> dict[str, Tensor]:
        return {path: weight.tensor for path, weight in self._root.all_weights().items()}

    def find(self, path: str) -> Tensor | None:
        keys = [] if path.startswith("/") else path.split("/")
        for count in reversed(range(len(keys))):  # A weight's own key may hold a slash.
            node, key = self._root.get("/".join(keys[:count])), "/".join(keys[count:])
            if node and key in node.weights:
                return node.weights[key].tensor
        return None

    def __getitem__(self, path: str) -> Tensor:
        if not isinstance(path, str) or (tensor := self.find(path)) is None:
            raise KeyError(path)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def __repr__(self) -> str:
        return repr(self._all)

    # `MappingProxyType` passes these on, as for a dict.

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._all)

    def __or__(self, other: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {**self._all, **other}

    def __ror__(self, other: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {**other, **self._all}

    def copy(self) -> dict[str, Tensor]:
        return dict(self._all)


class NotFoundError(KerasFileError):
    """No object has the path or the name that was given."""


def suggest(word: str, candidates: Iterable[str], lister: str = "summary()") -> str:
    nearest = difflib.get_close_matches(word, set(candidates), n=3, cutoff=0.5)
    if not nearest:
        return f"`{lister}` lists what is there."
    return f"Did you mean {' or '.join(map(repr, nearest))}?"


def _text(word: object, what: str) -> str:
    if isinstance(word, bool) or not isinstance(word, str | int):
        raise KerasFileError(f"Expected {what} as a string. Received: {word!r}")
    return str(word)


def find_object(checkpoint: Checkpoint, word: str) -> str:
    """The path of the one object with this full path, last segment or layer name."""
    word, root = _text(word, "an object's path or name"), checkpoint.root
    path = word.strip("/")
    if path in ("", "vars") and "vars" not in root.children:
        return ""
    if "/" in word and root.get(path):
        return path
    found = checkpoint.paths_called(word)
    if not found and word == root.name:
        return ""
    if len(found) == 1:
        return found[0]
    if found:
        # A leading slash makes a top-level key a path rather than a bare word.
        listed = ", ".join(repr(p if "/" in p else f"/{p}") for p in found[:10])
        raise KerasFileError(
            f"{word!r} is ambiguous. It is the key or the layer name of "
            f"{listed}{' and more' if len(found) > 10 else ''}. Pass the full path.",
            file=checkpoint.label,
            path=word,
        )
    known = (t for p, node in root.walk() for t in (p, names.split(p)[1], node.name) if t)
    raise NotFoundError(
        f"object {word!r} not found. {suggest(word, known)}", file=checkpoint.label, path=word
    )


def find_layer(checkpoint: Checkpoint, word: str) -> str:
    """As `find_object`, for an argument that is a layer's name before it is anything else."""
    named = [path for path, node in checkpoint.root.walk() if node.name == word]
    return named[0] if len(named) == 1 else find_object(checkpoint, word)


def find_copyable(checkpoint: Checkpoint, word: str) -> tuple[str, Node]:
    """An object; or one of an export's loose tensors, as an object's weight `0`."""
    if checkpoint.provenance.is_read_only and (weight := checkpoint.root.all_weights().get(word)):
        return word, Node({"0": weight}, groups={"vars": {}})
    path = find_object(checkpoint, word)
    return path, checkpoint.root[path]


def find_weight(checkpoint: Checkpoint, path: str, word: str | int) -> str:
    """The key of an object's weight, given its key (`0`) or its name (`kernel`)."""
    word, weights = _text(word, "a weight's name"), checkpoint.root[path].weights
    if word in weights:
        return word
    found = [key for key, weight in weights.items() if weight.role == word]
    if len(found) == 1:
        return found[0]
    listed = ", ".join(f"{k!r} ({w.role})" if w.role else repr(k) for k, w in weights.items())
    inner = [p for p, node in checkpoint.root[path].walk(path) if node.weights and p != path]
    held = f"It holds {listed}." if listed else "It has no weights of its own."
    held += f" There are more under {inner[0]!r}." if inner else ""
    raise KerasFileError(
        f"weight {word!r} not found in {path!r}. {held}", file=checkpoint.label, path=path
    )


def find_weights(checkpoint: Checkpoint, word: str) -> dict[str, Weight]:
    """One weight by its path or as `layer/kernel`, or else all the weights of an object."""
    everything = checkpoint.root.all_weights()
    if word in everything:
        return {word: everything[word]}
    try:
        path = find_object(checkpoint, word)
    except KerasFileError:
        if not names.split(word)[0]:
            raise
        path = find_tensor(checkpoint, word)[0]
        return {path: everything[path]}
    return checkpoint.root[path].all_weights(path)


def find_tensor(checkpoint: Checkpoint, word: str) -> tuple[str, Tensor]:
    """One weight and its path, given that path or `layer/kernel`."""
    tensors = TensorsByPath(checkpoint.root)
    if (tensor := tensors.find(_text(word, "a weight's path"))) is not None:
        return word, tensor
    owner, key = names.split(word)
    if not owner:
        raise KerasFileError(
            f"weight {word!r} not found. {suggest(word, tensors)}", file=checkpoint.label, path=word
        )
    owner = find_object(checkpoint, owner)
    path = names.join(owner, find_weight(checkpoint, owner, key))
    return path, tensors[path]


def select(checkpoint: Checkpoint, pattern: str | None) -> Node:
    """The tree cut down to what a glob matches by path, key or layer name, with its parents."""
    if pattern is None:
        return checkpoint.root
    glob = _text(pattern, "a pattern")

    def matches(*texts: str | None) -> bool:
        return any(text and (text == glob or fnmatch.fnmatchcase(text, glob)) for text in texts)

    def cut(path: str, node: Node) -> Node | None:
        if path and matches(path, names.split(path)[1], node.name):
            return node
        weights = {
            key: weight
            for key, weight in node.weights.items()
            if matches(names.join(path, key), weight.role and names.join(path, weight.role))
        }
        children = {k: c for k, n in node.children.items() if (c := cut(names.join(path, k), n))}
        if not weights and not children:
            return None
        return Node(weights, children, node.groups, name=node.name, layer=node.layer)

    if (selected := cut("", checkpoint.root)) is None:
        known = (t for path, node in checkpoint.root.walk() for t in (path, node.name) if t)
        raise KerasFileError(
            f"no path or layer name matches {glob!r}. {suggest(glob, known)}", file=checkpoint.label
        )
    return selected


def layer_name_at(root: Node, path: str) -> str | None:
    """The layer that a weight or an object belongs to, as the user's code calls it.

    That is the innermost one that the config lists, so an LSTM, and not its cell.
    """
    nodes = [node for place in names.ancestors(path) if (node := root.get(place)) and node.name]
    listed = [node for node in nodes if node.layer and "name" in node.layer.options]
    return (listed or nodes)[-1].name if nodes else None
