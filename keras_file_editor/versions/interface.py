"""What a migration pass is, and what it can see and say."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from ..analysis.findings import Finding
from ..base import names
from ..base.errors import RepairError
from ..edits.steps import Step
from ..model.checkpoint import Checkpoint
from ..model.graph import Component, name_in_graph
from ..model.live import LiveModel
from ..model.provenance import Provenance, Reader, Version, parse_version
from ..ops.rewriting import Rewriter
from ..runtime import built_ins
from ..runtime.screening import UnbuildableError
from ..tensors.recipes import Recipe

# loud: Keras raises without the change. silent: Keras loads the layer, and it predicts wrongly.
# refused: no change gives the same predictions. left out: a part that only training needs is gone.
# unknown class: the pass cannot go on without a class that the user has not supplied.
Effect = Literal["loud", "silent", "refused", "left out", "unknown class"]
_WAY_FORWARD = (
    "Put a Keras 3 layer in its place with `replace_layer` (`--replace-layer`), or pass your "
    "own model to `repair`."
)


class Note(NamedTuple):
    """What a pass changed, or could not.

    A note on a whole model gives `inner_layer` if one of that model's layers is the cause.
    """

    message: str
    effect: Effect = "loud"
    inner_layer: str | None = None


def refusal(why: str, inner_layer: str | None = None) -> Note:
    """A note that the model cannot be upgraded exactly, with what the user can do about it."""
    return Note(f"{why} {_WAY_FORWARD}", "refused", inner_layer)


def unbuildable(error: UnbuildableError) -> Note:
    """The note for a pass that needs a layer's output shape, which Keras could not work out."""
    return Note(error.reason, "unknown class" if error.cause == "class" else "refused")


def inexpressible(why: str) -> Note:
    """The note for a layer that the reader has no exact counterpart for."""
    return Note(why, "refused")


class Change(NamedTuple):
    """A note, with the pass that made it and the layer that it is about."""

    rule: str
    layer: str | None
    message: str
    effect: Effect
    inner_layer: str | None = None


class Attached(NamedTuple):
    """The outcome of giving a model's layers their weights.

    Attributes:
        is_by_order: Whether some layers are known only by the order of their weights.
        steps: What becomes of the optimizer and metric state, as a plan says it.
        failure: Why the layers could not be given their weights, if they could not.
    """

    is_by_order: bool = False
    steps: tuple[Step, ...] = ()
    failure: RepairError | None = None


def output_names_in_keras_2(model: Component) -> list[str]:
    """Each output is called after its layer. A layer's second output is `name_1`."""
    counts: Counter[str] = Counter()
    output_names = []
    for value in model.graph.output_values if model.graph else ():
        name = name_in_graph(value.layer)
        output_names.append(names.numbered(name, counts[name]))
        counts[name] += 1
    return output_names


class Migration:
    """One model on its way from the Keras that wrote it to another.

    Attributes:
        model: The model, which the passes change in place.
        target: The installed Keras's version. The passes first bring the model to its form.
        reader: The Keras that is to load the result, if that is another.
        custom: The user's custom objects, by name.
        saved_classes: The class that each layer had before any pass ran.
        saved_output_names: What Keras 2 called the model's outputs.
        frozen_by_a_holder: The layers that were not frozen themselves, but lay in a frozen one.
        attached: What was learnt when the layers were given their weights.
        is_for_users_model: Whether the weights are to go into a model from the user's own code.
            That model then says how they must change, through each pass's `WeightRule`.
        rewriter: Adds operations to the model's graphs.
        functions: For a layer that Keras operations must replace, what it computes.
    """

    def __init__(
        self,
        model: Component,
        source: Provenance,
        custom: Mapping[str, Any],
        reader: Reader | None = None,
    ) -> None:
        self.model, self.source, self.custom = model, source, custom
        self.target = parse_version(built_ins.version()) or (3,)
        self.reader = reader or Reader(self.target)
        self.saved_classes = {component: component.class_name for component in model.walk()}
        self.saved_output_names = output_names_in_keras_2(model)
        self.frozen_by_a_holder: set[Component] = set()
        self.attached = Attached()
        self.is_for_users_model = False
        self.rewriter = Rewriter(custom)
        self.functions: dict[Component, Callable[[Any], Any]] = {}
        self.changes: list[Change] = []

    @property
    def is_for_another_reader(self) -> bool:
        return self.reader != Reader(self.target)

    @property
    def has_refused(self) -> bool:
        return any(change.effect in ("refused", "unknown class") for change in self.changes)

    @property
    def left_out(self) -> list[str]:
        """The messages about the parts that only training needs and that are gone, each once."""
        messages = (change.message for change in self.changes if change.effect == "left out")
        return list(dict.fromkeys(messages))

    def crosses(self, layer: Component, *version: int) -> bool:
        """Whether the layer was written before this version, and is going to it or beyond.

        `crosses(layer, 3)` is true for a layer from Keras 1 or 2. It is never true for one that the
        user has put in, which has today's meaning already.
        """
        return self.source.is_before(*version) and self.target >= version and not layer.is_replaced

    def accepted(self, layer: Component, method: str = "__init__") -> frozenset[str] | None:
        """The names of the arguments that the layer's `method` takes in the installed Keras.

        Returns None if the class is not Keras's own.
        """
        module = layer.fields.get("module")
        is_built_in = isinstance(module, str) and module.split(".")[0] == "keras"
        if not is_built_in or layer.class_name in self.custom:
            return None
        return built_ins.arguments(layer.class_name, module, method)


Rewrite = Callable[[Component, Migration], Iterator[Note]]


# Gets a weight's recipe and its role, and gives the recipe with the change made.
WeightRewrite = Callable[[Recipe, str | None], Recipe]
Settings = Mapping[str, Any]


class WeightRule(NamedTuple):
    """How weights make up for a change when the model comes from the user's code.

    No layer can be added to such a model, and the file may have no config that a pass could read.

    Attributes:
        reason: What a plan says of it.
        concerns: Whether a file's config has a layer that the change is about.
        up: For old weights in today's layer. It gets the layer's class, its settings, and the old
            layer's settings where a config has them. None means that nothing has to change.
        down: For today's weights in a reader from before the change, by the path of each layer.
    """

    reason: str
    concerns: Callable[[Checkpoint], bool]
    up: Callable[[str, Settings, Settings | None], WeightRewrite | None]
    down: Callable[[LiveModel], dict[str, WeightRewrite]]


class Pass(NamedTuple):
    """One change between Keras versions.

    Attributes:
        name: What a plan calls it.
        rewrite: Detects the change in one component, makes it, and says so.
        changed_in: The version that brought it. None if the component itself shows the need.
        judge: Finds what the change does to old weights in the user's own model.
        reverse: Undoes the change in one component, for a reader from before it.
        for_weights: Makes up for the change in weights that go into the user's own model.
    """

    name: str
    rewrite: Rewrite
    changed_in: Version | None = None
    judge: Callable[[Checkpoint, LiveModel], Iterator[Finding]] | None = None
    reverse: Rewrite | None = None
    for_weights: WeightRule | None = None

    def backwards(self) -> Pass:
        """The pass that undoes this one, for an older reader."""
        assert self.reverse
        return Pass(self.name, self.reverse)
