"""Keras passes a Lambda's function the mask of its input, if the function has a `mask` parameter.

This pass writes that mask into the graph, and gives it to the Lambda's call. The `functions`
pass then translates the function with it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...model.graph import Component, Value, map_nested
from ...model.mask_rules import Rules, makes_a_mask
from ...model.provenance import Reader
from ...ops.lambda_functions import needs_translation, uses_its_mask
from ...ops.sizes import UnsupportedError
from ...runtime.screening import UnbuildableError
from ..interface import Migration, Note, Pass, refusal
from ..masks.state import DifferenceError
from ..masks.tracing import Trace


def _give_masks(layers: list[Component], migration: Migration) -> None:
    """Pass each call of these Lambdas, as `mask`, the mask that its input had under the writer."""
    rules = Rules.of(Reader(migration.source.version or migration.target))
    # With the writer's rules on both sides, the trace only works out the masks.
    trace = Trace(migration.model, migration, rules, rules, mends=False)
    trace.run()

    def writers_mask(item: Any) -> Any:
        return trace.at(item).writer if isinstance(item, Value) else item

    for call in (call for layer in layers for call in layer.calls):
        masks = map_nested(writers_mask, call.args[0])
        if call.kwargs.get("mask") is None:
            call.kwargs["mask"] = trace.tensors.written(masks)


def _rewrite(model: Component, migration: Migration) -> Iterator[Note]:
    """Write out the masks that Lambdas read, and refuse a Lambda that makes a mask of its own."""
    if model is not migration.model or not any(map(makes_a_mask, model.walk())):
        return
    lambdas = [layer for layer in model.walk() if needs_translation(layer, migration.custom)]
    for layer in lambdas:
        if layer.settings.get("mask") is not None:
            yield refusal(f"Its Lambda {layer.name!r} makes a mask with a function of its own.")
    mask_users = [layer for layer in lambdas if uses_its_mask(layer)]
    if not mask_users:
        return
    why_not = None
    if all(layer in model.layers for layer in mask_users):
        try:
            _give_masks(mask_users, migration)
        except (UnsupportedError, UnbuildableError) as error:
            why_not = error.reason.removesuffix(".")
        except DifferenceError as error:
            why_not = f"the mask cannot be followed through {error.layer.name!r}"
    else:
        why_not = "it lies inside another layer or model"
    if why_not:
        yield refusal(
            f"Its Lambda {mask_users[0].name!r} reads the mask of its input, and {why_not}."
        )
    else:
        yield Note("A Lambda reads the mask of its input, so that mask is written out.")


PASS = Pass("lambda_mask", _rewrite)
