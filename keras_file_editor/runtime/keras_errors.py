"""Finding the cause in an error that Keras has raised."""

from __future__ import annotations

import re
import traceback

from .keras_internals import import_keras


def advice_on_tensorflow_code(error: BaseException) -> str | None:
    """What to say if the error comes from a layer that calls `tf.` on another backend."""
    backend = import_keras().backend.backend()
    cause: BaseException | None = error
    while cause and backend != "tensorflow":
        frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
        packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
        if "tensorflow" in packages[1:]:
            caller = frames[packages.index("tensorflow", 1) - 1]
            if caller.f_globals.get("__name__", "").partition(".")[0] != "keras":
                return (
                    f"`{caller.f_code.co_qualname}` calls a `tf.` function, and Keras is running "
                    f"on {backend}. Set KERAS_BACKEND=tensorflow, or write it with `keras.ops`."
                )
        cause = cause.__cause__ or cause.__context__
    return None


def innermost(error: BaseException) -> str:
    """Keras wraps an error once for each enclosing layer, with the whole config each time."""
    text = re.sub(r"\x1b\[\d+m", "", str(error)).rpartition("Exception encountered: ")[2]
    layers = re.findall(r"deserializing class '(\w+)' using config=\{'name': '([^']*)'", str(error))
    where = f"{layers[-1][0]} {layers[-1][1]!r}: " if layers else ""
    text = re.split("Full object config|Arguments received by", text)[0]
    text = re.sub(r"<KerasTensor shape=(\([^)]*\))[^>]*>", r"a tensor of the shape \1", text)
    reason = where + " ".join(text.split())[:400]
    return advice_on_tensorflow_code(error) or reason
