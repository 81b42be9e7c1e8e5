"""The record that holds what is known about one built-in layer class.

`layer_table.py` has a record for each class, and `layer_facts.py` answers questions from them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

Settings = Mapping[str, Any]
WIDTH_SETTINGS = ("units", "filters", "output_dim")


class WeightFacts(NamedTuple):
    """One weight of a layer.

    Attributes:
        role: Its name in Keras, such as `kernel`.
        input_axis: The axis that has an entry for each feature of the layer's input, if one has.
        exists: Says from the layer's settings whether the layer has it.
        trains: False for a statistic.
        sizes: {setting: the axis whose size it gives}. Each gate has a block of that size.
    """

    role: str
    input_axis: int | None = None
    exists: Callable[[Settings], Any] = lambda settings: True
    trains: bool = True
    sizes: Mapping[str, int] = {}

    @property
    def output_axis(self) -> int | None:
        """The axis that has an entry for each channel that the layer makes, if one has."""
        return next((self.sizes[key] for key in WIDTH_SETTINGS if key in self.sizes), None)


class LayerFacts(NamedTuple):
    """What a layer class stores, which of its settings matter, and how it treats its input.

    A setting that none of the three lists names is taken to change the predictions. So a class
    with an empty record, or an argument that a new Keras adds, is judged on the safe side.

    Attributes:
        weights: Its own, in the order in which they are stored.
        gates: For each equal block of its weights' last axis, the setting that activates it.
        cell: The class of the cell that holds a recurrent layer's weights.
        directions: The keys under which it stores its forward and its backward layer.
        projections: {key: name} of attention's EinsumDense layers, in the order they are built.
        wraps: The setting that holds the layer, the cell or the cells that it applies.

        harmless_settings: Once the weights are loaded, these never change its outputs.
        size_settings: A change in these shows in the weights, and is reported there.
        training_settings: These act only in a call with `training=True`.
        acts_in_training: Says from its settings whether `training=True` changes its outputs.
        outside_training: What a layer that only acts in training does otherwise.

        is_recurrent: It reads a sequence step by step, and can be given an initial state.
        is_lookup: It has a vocabulary.
        is_merge: It joins a list of tensors.
        is_commutative: The order of that list does not change its result.
        is_elementwise: Each output element is made from the same element of each input.
        works_along_axis: It works along its `axis` setting, and treats the other axes alike.
        is_spatial: It moves or pools positions, and treats every feature alike.
        keeps_features: Each output feature is made from the same input feature alone.
        treats_steps_alike: It works along the last axis alone, so a TimeDistributed adds nothing.
        keeps_rank: Its output has as many axes as its input.
        packs_features: It lays several things side by side on one axis, as Flatten does.
        chooses_its_dtype: It gives whole numbers, whatever its dtype policy is.
        takes_ids: It reads its input as ids or categories, so that must not be rounded.
        preprocesses: It works on the data as they come, which may be of any size.
        reads_mask: Its outputs depend on the mask that it is given.
    """

    weights: tuple[WeightFacts, ...] = ()
    gates: tuple[str, ...] = ()
    cell: str | None = None
    directions: tuple[str, ...] = ()
    projections: Mapping[str, str] = {}
    wraps: str | None = None

    harmless_settings: tuple[str, ...] = ()
    size_settings: tuple[str, ...] = ()
    training_settings: tuple[str, ...] = ()
    acts_in_training: Callable[[Settings], Any] = lambda settings: False
    outside_training: Literal["returns its input", "casts its input"] | None = None

    is_recurrent: bool = False
    is_lookup: bool = False
    is_merge: bool = False
    is_commutative: bool = False
    is_elementwise: bool = False
    works_along_axis: bool = False
    is_spatial: bool = False
    keeps_features: bool = False
    treats_steps_alike: bool = False
    keeps_rank: bool = False
    packs_features: bool = False
    chooses_its_dtype: bool = False
    takes_ids: bool = False
    preprocesses: bool = False
    reads_mask: bool = False

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(weight.role for weight in self.weights)

    @property
    def makes_features(self) -> bool:
        """Whether its output's features are new ones, as a Dense's are and a ReLU's are not."""
        has_a_kernel = bool(self.gates) and not self.keeps_features
        is_a_table = "embeddings" in self.roles
        return has_a_kernel or is_a_table or self.is_recurrent or bool(self.projections)

    @property
    def ends_with_activation(self) -> bool:
        """Whether `activation` is the last thing that it applies, as in Dense and unlike a cell."""
        return self.gates == ("activation",) and "recurrent_kernel" not in self.roles
