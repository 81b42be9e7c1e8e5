"""What a pickle would import and call. Only its opcodes are read."""

from __future__ import annotations

import pickletools
import re
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from ...base import limits

# These only rebuild tensors, arrays and plain containers.
_HARMLESS = re.compile(
    r"collections\.OrderedDict|_codecs\.encode|argparse\.Namespace|_?io\.BytesIO"
    r"|(builtins|__builtin__)\.(set|frozenset|bytearray|complex|slice|range)"
    r"|torch\.([A-Za-z0-9]+Storage|Size|Tensor|device|b?float\d+\w*|u?int\d+|bool)"
    r"|torch\._utils\._rebuild_(tensor|tensor_v2|tensor_v3|parameter|qtensor|sparse_tensor)"
    r"|torch\.(per_tensor_affine|per_channel_affine|storage\.UntypedStorage)"
    r"|numpy\.(ndarray|dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|(tf_)?keras\.(src\.)?saving\.pickle_utils\.deserialize_model_from_bytecode"
)
_GETATTR = ("builtins.getattr", "__builtin__.getattr")
_KERAS_MODEL = re.compile(r"keras\.src\.models\.\w+\.(Model|Functional|Sequential)")
_TORCH_MAGIC, _PICKLES_OF_OLD_TORCH = 0x1950A86A20F9469CFC6C, 5


class _Token(NamedTuple):
    kind: str  # "name", "text", "data", or any other opcode.
    value: Any = None


def _tokens(stream: IO[bytes]) -> Iterator[_Token]:
    """One pickle's opcodes, with its memo and its imports resolved.

    An import takes its name from the stack. Unless the two texts were pushed just before, that
    name is not known.
    """
    memo: dict[int, _Token] = {}
    before = last = _Token("none")
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        limits.check(count, limits.PICKLE_OBJECTS, "The length of its pickle")
        kind = opcode.name
        if kind in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            is_kept = last.kind in ("name", "text") and len(last.value) < 1000
            slot: Any = len(memo) if kind == "MEMOIZE" else argument
            memo[slot] = last if is_kept else _Token("other")
            continue
        if kind in ("FRAME", "PROTO"):
            continue
        if kind in ("GET", "BINGET", "LONG_BINGET"):
            token = memo.get(argument, _Token("other"))  # type: ignore[arg-type]
        elif kind in ("GLOBAL", "INST"):
            token = _Token("name", str(argument).replace(" ", "."))
        elif kind == "STACK_GLOBAL" and before.kind == last.kind == "text":
            token = _Token("name", f"{before.value}.{last.value}")
        elif kind in ("STACK_GLOBAL", "EXT1", "EXT2", "EXT4"):
            token = _Token("name", "a name that it computes")
        elif isinstance(argument, str | bytes | bytearray):
            token = _Token("text" if isinstance(argument, str) else "data", argument)
        else:
            token = _Token(kind, argument)
        before, last = last, token
        yield token


def _without_the_loader_of_keras(tokens: list[_Token]) -> list[_Token]:
    """A Keras 3 model pickles itself as `getattr(Functional, "_unpickle_model")`."""
    rest = [_Token("text", "_unpickle_model"), _Token("TUPLE2"), _Token("REDUCE")]
    kept = list(tokens)
    for start in (
        n for n, each in enumerate(tokens) if each.kind == "name" and each.value in _GETATTR
    ):
        # With protocol 4, the two texts of the class's name come first.
        has_texts = [each.kind for each in tokens[start + 1 : start + 4]] == [
            "text",
            "text",
            "name",
        ]
        place = start + (3 if has_texts else 1)
        owner, *others = tokens[place : place + 4] or [_Token("none")]
        if owner.kind == "name" and _KERAS_MODEL.fullmatch(owner.value) and others == rest:
            kept[start] = kept[place] = _Token("other")
    return kept


def objections(stream: IO[bytes], scan_data: Callable[[bytes], None]) -> Iterator[str]:
    """A file may hold several pickles in a row. `scan_data` gets the files that they embed."""
    names: dict[str, None] = {}
    remaining = limits.ENTRIES
    try:
        while remaining:
            tokens = []
            for token in _tokens(stream):
                if token.kind in ("text", "data") and len(token.value) > 256:
                    is_text = token.kind == "text"  # Protocol 2 has bytes as text.
                    scan_data(token.value.encode("latin-1", "ignore") if is_text else token.value)
                    token = _Token("data")
                if token == _Token("LONG1", _TORCH_MAGIC):  # Raw tensors follow its pickles.
                    remaining = min(remaining, _PICKLES_OF_OLD_TORCH)
                if token.kind == "name":
                    names.setdefault(token.value)
                tokens.append(token)
            yield from _objections_to(_without_the_loader_of_keras(tokens))
            names, remaining, place = {}, remaining - 1, stream.tell()
            if not stream.read(1):
                return
            stream.seek(place)
    except ValueError:
        yield from _objections_to([_Token("name", name) for name in names])
        yield "A pickle that cannot be read to its end, so what else it calls is not known."


def _objections_to(tokens: list[_Token]) -> Iterator[str]:
    for name in dict.fromkeys(each.value for each in tokens if each.kind == "name"):
        if not _HARMLESS.fullmatch(name):
            yield f"A pickle that imports or calls {name}."
