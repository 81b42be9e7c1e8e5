"""Which module or layer of the source an ONNX node came from."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import Any

from ...base.names import for_a_layer

_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_OF_A_WEIGHT = re.compile(r"(.+)[./](weight|kernel|gamma|embeddings|W)(:0)?")
_TENSORFLOW_CALL = re.compile(r"(Stateful)?PartitionedCall(_\d+)?|Tensordot|batchnorm|moments")


def _from_a_path(scopes: list[str]) -> str:
    """`/layer1/layer1.0/conv1/Conv` is in `layer1.0.conv1`: a scope may repeat the one before."""
    parts: list[str] = []
    for scope in scopes:
        if parts and scope.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(scope)
    return ".".join(parts)


def module_of(node: Any, initializers: Container[str]) -> str:
    """A name that Keras takes for a layer, or "" if nothing shows."""
    weights = (_OF_A_WEIGHT.fullmatch(name) for name in node.input if name in initializers)
    recorded = [each.value for each in node.metadata_props if each.key == _SCOPES_KEY]
    if recorded:  # The modules around it, and then the function: ['', 'body', 'body.0', 'conv2d']
        name = "".join(re.findall(r"'([^']*)'", recorded[0])[-2:-1])
    elif node.name.startswith("/"):
        name = _from_a_path(node.name.split("/")[1:-1])
    elif found := next(filter(None, weights), None):
        name = found[1].rpartition("/")[2]
    else:  # tf2onnx keeps TensorFlow's names, such as `model/dense/MatMul`.
        scopes = [
            each for each in node.name.split("/")[:-1] if not _TENSORFLOW_CALL.fullmatch(each)
        ]
        name = "".join(scopes[-1:])
    return for_a_layer(name)
