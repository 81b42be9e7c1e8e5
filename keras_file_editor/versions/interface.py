"""What a migration pass is, and what it can see and say."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from ..analysis.findings import Finding
from ..base.errors import RepairError
from ..edits.steps import Step
from ..model import layer_facts
from ..model.checkpoint import Checkpoint
from ..model.graph import Component, Graph, built_in
from ..model.live import LiveLayer, LiveModel, live
from ..model.provenance import Provenance, Reader, Version, parse_version
from ..ops.rewriting import Rewriter
from ..runtime import built_ins
from ..runtime.build import UnbuildableError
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
    return Note(f"{why} {_WAY_FORWARD}", "refused", inner_layer)


def unbuildable(error: UnbuildableError) -> Note:
    """Keras could not say which shape a layer gives, and the pass needs that."""
    return Note(error.reason, "unknown class" if error.cause == "class" else "refused")


def inexpressible(why: str) -> Note:
    """The reader has nothing that computes the same."""
    return Note(why, "refused")


class Change(NamedTuple):
    """A note, with the pass that made it and the layer that it is about."""

    rule: str
    layer: str | None
    message: str
    effect: Effect
    inner_layer: str | None = None


class Attached(NamedTuple):
    """
    Attributes:
        is_by_order: Whether some layers are known only by the order of their weights.
        steps: What becomes of the optimizer and metric state, as a plan says it.
        failure: Why the layers could not be given their weights, if they could not.
    """

    is_by_order: bool = False
    steps: tuple[Step, ...] = ()
    failure: RepairError | None = None


class Migration:
    """One model on its way from the Keras that wrote it to another.

    Attributes:
        model: The model, which the passes change in place.
        target: The installed Keras's version. The passes first bring the model to its form.
        reader: The Keras that is to load the result, if that is another.
        custom: The user's custom objects, by name.
        saved_classes: The class that each layer had before any pass ran.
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
        return [*dict.fromkeys(c.message for c in self.changes if c.effect == "left out")]

    def crosses(self, layer: Component, *version: int) -> bool:
        """Whether the layer was written before this version, and is going to it or beyond."""
        return self.source.is_before(*version) and self.target >= version and not layer.is_replaced

    def accepted(self, layer: Component, method: str = "__init__") -> frozenset[str] | None:
        """The arguments that the target Keras takes. None if the class is not its own."""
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
        assert self.reverse
        return Pass(self.name, self.reverse)


def per_axis(value: Any, rank: int) -> list[int]:
    """A window's size or stride, which a config may give as one number for all axes."""
    return list(value) if isinstance(value, list | tuple) else [value] * rank


def cast_to_float(**settings: Any) -> Component:
    """Rescaling by one is a cast that every Keras has as a layer."""
    return built_in("Rescaling", scale=1.0, offset=0.0, **settings)


def replace_with_sequential(layer: Component, *layers: Component) -> None:
    """Put a Sequential in the layer's place, under its name. The one of `layers` that has
    weights gets the layer's."""
    for member in layers:
        if member.class_name in layer_facts.WITH_WEIGHTS:
            member.objects, layer.objects = layer.objects, {}
    sequence = built_in("Sequential", "keras", name=layer.name)
    sequence.graph = Graph.sequential(list(layers))
    layer.replace_with(sequence)


def built_in_layers(model: LiveModel) -> Iterator[tuple[str, str, LiveLayer]]:
    """(path, built-in class, layer). A recurrent layer is given as its cell."""
    for path, node in model.root.walk():
        if (base := live(node).base) and "cell" not in node.children:
            yield path, base, live(node)


def caution(model: LiveModel, path: str, message: str, fix: str) -> Finding:
    """A warning about a change that editing the weights cannot fix."""
    place = path.removesuffix("/cell")
    return Finding("unchecked", place, message, fix, model.root[place].name)
