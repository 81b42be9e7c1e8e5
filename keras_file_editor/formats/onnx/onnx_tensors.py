"""An ONNX file's tensors, which stay in their file until they are read."""

from __future__ import annotations

import math
import posixpath
from typing import Any

import numpy as np
import onnx

from ...base.errors import KerasFileError
from ...storage.windows import StoredTensor, Window
from ...tensors.tensor import ArrayTensor, Tensor
from .. import detect, exported
from ..interface import Probe


def dtype_of(number: int) -> np.dtype:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(number))


class TensorReader:
    """`data` is the whole file. It is only needed while the tensors are being found."""

    def __init__(self, probe: Probe, data: bytes) -> None:
        self._probe, self._places = probe, exported.Places(data)
        self._external: dict[str, Window] = {}

    def _window_for(self, location: str) -> Window:
        if location not in self._external:
            try:
                window = self._probe.beside(posixpath.normpath(location))
            except KerasFileError:
                raise KerasFileError(
                    f"It keeps weights in {location!r}, which is outside its own folder, so that "
                    "is not read."
                ) from None
            if window is None:
                raise KerasFileError(
                    f"It keeps its weights in the file {location!r}, which is missing. Put that "
                    "beside it."
                )
            if detect.is_lfs_pointer(window.read(0, detect.HEAD_BYTES)):
                raise KerasFileError(
                    f"Its {location!r} is a Git LFS pointer, not the file itself. Run "
                    "`git lfs pull` in its repository."
                )
            self._external[location] = window
        return self._external[location]

    def _in_another_file(self, proto: Any, size: int) -> tuple[Window, int]:
        """(the file of external data, the offset in it) for a tensor of `size` bytes."""
        place = {entry.key: entry.value for entry in proto.external_data}
        window, offset = self._window_for(place["location"]), int(place.get("offset", 0))
        if offset < 0 or offset + size > window.size:
            raise KerasFileError(
                f"{place['location']!r} ends before the weight {proto.name!r} does, so it is "
                "truncated. Copy or download it again."
            )
        return window, offset

    def tensor(self, proto: Any) -> Tensor:
        """A large one stays in its file. A small or a packed one is read now."""
        shape, dtype = tuple(proto.dims), dtype_of(proto.data_type)
        size = math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0:
            raise KerasFileError(f"{proto.name!r} has the shape {shape}, so it is damaged.")
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            if "4" in dtype.name and dtype.itemsize == 1 and "float8" not in dtype.name:
                raise KerasFileError(f"{proto.name!r} has 4-bit numbers, which we do not read.")
            return StoredTensor(shape, dtype, *self._in_another_file(proto, size))
        raw = proto.raw_data
        if size > exported.MOST_BYTES_IN_MEMORY and len(raw) == size:
            return StoredTensor(shape, dtype, self._probe.window, self._places.of(raw))
        return ArrayTensor(onnx.numpy_helper.to_array(proto))
