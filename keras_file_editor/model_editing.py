"""The editor's methods that change the model itself. Each imports its verb when called."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .edits.steps import Step
from .verbs.workspace import Workspace


def _model_edits() -> Any:
    from .verbs import model_edits

    return model_edits


def _merging() -> Any:
    from .verbs import merging

    return merging


def _sources(others: Any) -> list[Any]:
    listed = others if isinstance(others, list | tuple | Iterator) else [others]
    return [each._workspace if isinstance(each, ModelEditing) else each for each in listed]


class ModelEditing:
    _workspace: Workspace

    def set_input_shape(
        self,
        shape: Sequence[int | None] | Mapping[str, Sequence[int | None]],
        *,
        input_name: str | None = None,
        allow: str | Iterable[str] = (),
        fill: float | None = None,
    ) -> Step:
        """Give the model's input another shape. Nested models follow.

        Args:
            shape: With the batch axis, and None for a size that is free. For inputs that must
                change together, a dict with a shape for each one's name.
            input_name: Which input, if the model has several.
            allow: `"resize"` or `"initialize"`, if a weight has to change its shape. A resize from
                three channels to one sums the first kernel.
            fill: What a resized kernel gets for its new entries. With 0, a new channel adds
                nothing.

        Returns:
            A `Step` that says what happens to the predictions, as each edit of the model does.

        Raises:
            RepairError: If a weight would change its shape, and `allow` does not accept that.

        Example:
            >>> editor.set_input_shape((None, 320, 320, 3))
        """
        return _model_edits().set_input_shape(self._workspace, shape, input_name, allow, fill)

    def update_layer(
        self,
        pattern: str,
        settings: Mapping[str, Any] | None = None,
        *,
        remove: str | Iterable[str] = (),
        allow: str | Iterable[str] = (),
    ) -> Step:
        """Change or remove settings of each layer that matches.

        Args:
            pattern: A layer's name, or a glob over names.
            settings: Arguments of the layer's class. `training` sets that argument of its calls.
            remove: The settings to take out of the config.
            allow: `"resize"`, `"initialize"` or `"drop"`, if the layer then needs other weights.

        Example:
            >>> editor.update_layer("head", {"units": 3}, allow="initialize")
        """
        return _model_edits().update_layer(self._workspace, pattern, settings, remove, allow)

    def remove_layer(self, pattern: str, *, allow: str | Iterable[str] = ()) -> Step:
        """Take out each layer that matches, with its weights. What used it gets its one input.

        Args:
            pattern: A layer's name, or a glob over names.
            allow: `"resize"` or `"initialize"`, if a later layer then needs other weights.
        """
        return _model_edits().remove_layer(self._workspace, pattern, allow)

    def insert_layer(self, layer: Any, *, after: str, allow: str | Iterable[str] = ()) -> Step:
        """Put a layer behind another. All that used that one's output then uses the new one's.

        Args:
            layer: A Keras layer. If it is built, it brings its weights. If not, they come from its
                initializers.
            after: The name of a layer, which may be an input or an output.
            allow: `"resize"` or `"initialize"`, if a later layer then needs other weights.

        Example:
            >>> editor.insert_layer(keras.layers.Rescaling(1 / 255), after="image")
        """
        return _model_edits().insert_layer(self._workspace, layer, after, allow)

    def extract(
        self, outputs: str | Sequence[str] | None = None, inputs: str | Sequence[str] | None = None
    ) -> Step:
        """Keep only the part of the model between some layers' outputs.

        The layers may lie inside nested models. For a layer that is called several times,
        `"encoder:1"` names its second call. In a graph that is not repaired yet, such as an ONNX
        file or a frozen one, the names are those of its tensors or nodes.

        Args:
            outputs: The layers whose outputs the model is to give. By default, it gives the same.
            inputs: The layers whose outputs it is to take as inputs. By default, it takes those of
                its own inputs that it still needs.

        Example:
            >>> editor.extract(outputs="avg_pool")
        """
        return _model_edits().extract_part(self._workspace, outputs, inputs)

    def bind_input(self, name: str, value: Any) -> Step:
        """Make one of the inputs a constant. It also works on a graph that is not repaired yet.

        Args:
            name: The input's name.
            value: A number, or an array. For a model that has layers, it is that of one sample.

        Example:
            >>> editor.bind_input("keep_prob", 1.0)
        """
        return _model_edits().bind_input(self._workspace, name, value)

    def delete_channels(self, layer: str, channels: Iterable[int]) -> Step:
        """Delete these outputs of a layer, and all that is coupled to them.

        On a head, that deletes classes. Optimizer slots follow, so training resumes.

        Example:
            >>> editor.delete_channels("stem", [1, 4])
        """
        return _model_edits().delete_channels(self._workspace, layer, channels)

    def prune(self, fraction: float, pattern: str | None = None) -> Step:
        """Delete this share of the channels of each group of coupled layers.

        Those go whose own filters are smallest, times the scale of a normalization after them.
        The model's outputs stay, and so does a group that cannot be followed.

        Args:
            fraction: Such as 0.3.
            pattern: Only the groups that have a layer of this name, which may be a glob.
        """
        return _model_edits().prune(self._workspace, fraction, pattern)

    def fold_batch_norm(self, pattern: str | None = None) -> Step:
        """Fold each BatchNormalization into a kernel next to it, wherever that is exact."""
        return _model_edits().fold_batch_norm(self._workspace, pattern)

    def prepend(self, other: Any) -> Step:
        """Put another model in front of this one. It may be a file, an editor or a Keras model."""
        return _merging().prepend(self._workspace, *_sources([other]))

    def append(self, other: Any) -> Step:
        """Put another model behind this one. It may be a file, an editor or a Keras model."""
        return _merging().append(self._workspace, *_sources([other]))

    def average(self, others: Any, *, shares: Iterable[float] | None = None) -> Step:
        """Make each weight the mean of this checkpoint's and those of others of the same model.

        Args:
            others: Files, editors or Keras models.
            shares: One number for each model, this one first. By default they are equal.

        Example:
            >>> editor.average(["epoch_9.keras", "epoch_10.keras"])
        """
        return _merging().average(self._workspace, _sources(others), shares)

    def ensemble(self, others: Any, *, shares: Iterable[float] | None = None) -> Step:
        """Make one model that gives the mean of this one's outputs and the others'.

        The arguments are those of `average`, but the models may differ inside.
        """
        return _merging().ensemble(self._workspace, _sources(others), shares)

    def inline_models(self) -> Step:
        """Put the layers of each nested model in its place. Shared layers stay shared."""
        return _model_edits().inline_models(self._workspace)

    def to_channels_last(self) -> Step:
        """Make the model take and give its images with their channels last, as Keras usually does.

        The `Permute` layers at an imported model's ends go, and so does `"channels_first"`.
        """
        return _model_edits().to_channels_last(self._workspace)

    def set_dtype_policy(self, policy: str, pattern: str | None = None) -> Step:
        """Set the layers' dtype policy, and cast their weights to suit it.

        Args:
            policy: Such as `"float32"` or `"mixed_float16"`.
            pattern: A layer's name, or a glob over names. By default the whole model changes, and
                its optimizer gains or loses its loss scaling.
        """
        return _model_edits().set_dtype_policy(self._workspace, policy, pattern)

    def merge_lora(self) -> Step:
        """Fold each LoRA adapter into its kernel, and turn LoRA off."""
        return _model_edits().merge_lora(self._workspace)
