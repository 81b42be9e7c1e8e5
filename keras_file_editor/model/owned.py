"""What a layer of a `Graph` owns: its weights with their optimizer slots, and its vocabulary.

Each weight carries the recipe that makes it from the file's weights. So whatever moves a layer
moves its weights, and a change to a weight can be replayed on another file.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..base.blob import Blob
from ..tensors import recipes
from ..tensors.recipes import Recipe
from ..tensors.tensor import Shape, Tensor


@dataclass(frozen=True)
class OwnedWeight:
    """
    Attributes:
        recipe: How it is made from the file's weights.
        tensor: What that gives for this file. It is read only when it is used.
        role: Its name in Keras, such as `kernel`, where that is known.
        slots: The optimizer's variables for it, such as Adam's momentum and velocity.
        place_in_optimizer: Its position among the weights that the saved optimizer trained.
        scope: In a legacy file, what comes before the role in its stored name.
    """

    recipe: Recipe
    tensor: Tensor
    role: str | None = None
    slots: tuple[OwnedWeight, ...] = ()
    place_in_optimizer: int | None = None
    scope: str = ""

    @classmethod
    def new(cls, recipe: Recipe, role: str | None = None) -> OwnedWeight:
        """A weight whose recipe takes nothing from the file."""
        return cls(recipe, recipe.build({}), role)

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def is_as_saved(self) -> bool:
        return isinstance(self.recipe, recipes.Saved)

    def rewritten(self, step: Callable[..., Recipe], *others: OwnedWeight) -> OwnedWeight:
        """The weight after one more step, such as `lambda kernel: Scaled(kernel, (1.2,))`.

        The step also gets the recipe of each of the `others`. The slots were for the old values,
        so they are left behind.
        """
        weights = self, *others
        tensor = step(*(recipes.Value(each.tensor) for each in weights)).build({})
        recipe = step(*(each.recipe for each in weights))
        return replace(self, recipe=recipe, tensor=tensor, slots=())

    def with_slots_rewritten(self, step: Callable[[Recipe], Recipe]) -> OwnedWeight:
        """As `rewritten`, for a step that suits the slots too, such as a transposition."""
        slots = tuple(slot.with_slots_rewritten(step) for slot in self.slots)
        return replace(self.rewritten(step), slots=slots)


@dataclass(frozen=True)
class OwnedObject:
    """One object as Keras stores it: a layer itself, or a part of it such as an LSTM's cell.

    Attributes:
        source: The path of the file's object whose attributes and assets it takes over.
        assets: Its files, such as a vocabulary.
        position: Its place in its list, where no config says.
        is_training_state: Whether it is an optimizer whose slots could not be given to weights.
    """

    class_name: str = ""
    name: str | None = None
    source: str | None = None
    weights: Mapping[str, OwnedWeight] = field(default_factory=dict)
    assets: Mapping[str, Blob] = field(default_factory=dict)
    position: int | None = None
    is_training_state: bool = False

    def __deepcopy__(self, memo: Any) -> OwnedObject:
        """It never changes, and a real copy would read its tensors."""
        return self

    def with_each_weight(self, change: Callable[[OwnedWeight], OwnedWeight]) -> OwnedObject:
        return replace(self, weights={key: change(each) for key, each in self.weights.items()})


@dataclass(frozen=True)
class OptimizerState:
    """What is left of a model's optimizer once each weight has been given its slots.

    Keras stores the counters, and then one or more runs through all the weights that train. Adam
    has one run with two slots for each weight, and with `amsgrad` a second run with one.

    Attributes:
        counters: The step count, the learning rate and the like, which come first.
        runs: How many slots each weight has in each run.
        last_counters: Those that come after the slots, as Nadam has one.
        loss_scale: The variables of the `LossScaleOptimizer` around it, if there is one.
    """

    name: str | None
    counters: tuple[OwnedWeight, ...]
    runs: tuple[int, ...]
    last_counters: tuple[OwnedWeight, ...] = ()
    loss_scale: tuple[OwnedWeight, ...] = ()

    def __deepcopy__(self, memo: Any) -> OptimizerState:
        return self
