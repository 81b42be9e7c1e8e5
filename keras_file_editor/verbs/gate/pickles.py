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
# PyTorch's old format is five pickles, of which the first holds this number, and then raw tensors.
_TORCH_MAGIC, _PICKLES_OF_OLD_TORCH = 0x1950A86A20F9469CFC6C, 5
_LONGEST_NAME = 1000  # A longer text is not kept in the memo.
_LONGEST_PLAIN_DATA = 256  # Anything longer may be an embedded file.


class _Token(NamedTuple):
    kind: str  # "name", "text", "data", or any other opcode.
    value: Any = None


def _tokens(stream: IO[bytes]) -> Iterator[_Token]:
    """One pickle's opcodes, with its memo and its imports resolved.

    An import takes its name from the stack. Unless the two texts were pushed just before, that
    name is not known.
    """
    memo: dict[int, _Token] = {}
    second_last = last = _Token("none")
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        limits.check(count, limits.PICKLE_OBJECTS, "The length of its pickle")
        kind = opcode.name
        if kind in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            # These store the last value in the memo. Only one that could name an import matters.
            is_kept = last.kind in ("name", "text") and len(last.value) < _LONGEST_NAME
            slot: Any = len(memo) if kind == "MEMOIZE" else argument
            memo[slot] = last if is_kept else _Token("other")
            continue
        if kind in ("FRAME", "PROTO"):
            continue
        if kind in ("GET", "BINGET", "LONG_BINGET"):
            token = memo.get(argument, _Token("other"))  # type: ignore[arg-type]
        elif kind in ("GLOBAL", "INST"):  # The argument is such as "os system".
            token = _Token("name", str(argument).replace(" ", "."))
        elif kind == "STACK_GLOBAL" and second_last.kind == last.kind == "text":
            token = _Token("name", f"{second_last.value}.{last.value}")
        elif kind in ("STACK_GLOBAL", "EXT1", "EXT2", "EXT4"):
            token = _Token("name", "a name that it computes")
        elif isinstance(argument, str | bytes | bytearray):
            token = _Token("text" if isinstance(argument, str) else "data", argument)
        else:
            token = _Token(kind, argument)
        second_last, last = last, token
        yield token


def _without_the_loader_of_keras(tokens: list[_Token]) -> list[_Token]:
    """The tokens, with the two imports blanked out by which a Keras 3 model unpickles itself.

    It does so with `getattr(Functional, "_unpickle_model")`.
    """
    rest_of_call = [_Token("text", "_unpickle_model"), _Token("TUPLE2"), _Token("REDUCE")]
    kept = list(tokens)
    for start, token in enumerate(tokens):
        if token.kind != "name" or token.value not in _GETATTR:
            continue
        # With protocol 4, the two texts of the class's name come first.
        next_kinds = [later.kind for later in tokens[start + 1 : start + 4]]
        class_at = start + 3 if next_kinds == ["text", "text", "name"] else start + 1
        after_class = class_at + 1
        if tokens[after_class : after_class + len(rest_of_call)] != rest_of_call:
            continue
        model_class = tokens[class_at]
        if model_class.kind == "name" and _KERAS_MODEL.fullmatch(model_class.value):
            kept[start] = kept[class_at] = _Token("other")
    return kept


def _without_long_data(token: _Token, scan_data: Callable[[bytes], None]) -> _Token:
    """The token, or a blank one if it is long enough to be a file. That goes to `scan_data`."""
    if token.kind not in ("text", "data") or len(token.value) <= _LONGEST_PLAIN_DATA:
        return token
    is_text = token.kind == "text"  # Protocol 2 has bytes as text.
    scan_data(token.value.encode("latin-1", "ignore") if is_text else token.value)
    return _Token("data")


def objections(stream: IO[bytes], scan_data: Callable[[bytes], None]) -> Iterator[str]:
    """A sentence for each import that is not known to be harmless.

    A file may hold several pickles in a row. `scan_data` gets the files that they embed.
    """
    pickles_left = limits.ENTRIES
    try:
        while pickles_left:
            tokens = []
            for token in _tokens(stream):
                if token == _Token("LONG1", _TORCH_MAGIC):  # Raw tensors follow its pickles.
                    pickles_left = min(pickles_left, _PICKLES_OF_OLD_TORCH)
                tokens.append(_without_long_data(token, scan_data))
            yield from _objections_to(_without_the_loader_of_keras(tokens))
            tokens = []  # They have been reported.
            pickles_left -= 1
            position = stream.tell()
            is_at_the_end = not stream.read(1)
            if is_at_the_end:
                return
            stream.seek(position)
    except ValueError:
        yield from _objections_to(tokens)
        yield "A pickle that cannot be read to its end, so what else it calls is not known."


def _objections_to(tokens: list[_Token]) -> Iterator[str]:
    for name in dict.fromkeys(token.value for token in tokens if token.kind == "name"):
        if not _HARMLESS.fullmatch(name):
            yield f"A pickle that imports or calls {name}."
