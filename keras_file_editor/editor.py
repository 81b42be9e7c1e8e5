"""`KerasFileEditor`, the front of the package."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from .analysis.findings import Comparison
from .analysis.verification import Verification
from .base.errors import KerasFileError, missing_extra, warn
from .base.url import shown
from .edits import weight_edits
from .edits.history import History
from .edits.plan import Plan
from .edits.session import as_json, nested_edits
from .formats.hdf5.hdf5_read import plain
from .model import addressing, operators
from .model.checkpoint import Checkpoint
from .model_editing import ModelEditing
from .runtime.keras_internals import as_tensor
from .runtime.original import Original
from .storage.files import Files
from .tensors.derived import Derived, Taken
from .tensors.tensor import Tensor, as_dtype
from .verbs.workspace import FilePath, Workspace, as_path, checkpoint_of
from .views import comparison as comparison_view
from .views import progress
from .views import summary as summary_view
from .views.diff import Diff

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class KerasFileEditor(ModelEditing):
    """Inspects, compares, edits and repairs a saved Keras model.

    Opening reads only the file's structure and does not import Keras. Edits change the editor's
    view, and nothing on disk, until `save`. An object is named by its full path
    (`layers/dense_1`), its last segment (`dense_1`) or its layer name.

    Args:
        filepath: The checkpoint. Its format is recognised by its content.
        reference_model: The model to use wherever a method is given none. Wherever a model is
            taken, the path of a saved model or another editor will do too.
        custom_objects: Classes and functions that the file's config names, by name.
        original: An `Original`, in which `repair`, `verify` and `save` may run the file's code.

    Example:
        >>> editor = KerasFileEditor("model.keras")
        >>> editor.compare(model)
        >>> editor.rename_object("layers/dense_1", "dense_2")
        >>> editor.save("fixed.keras")
    """

    def __init__(
        self,
        filepath: FilePath,
        reference_model: Any = None,
        *,
        custom_objects: Mapping[str, Any] | None = None,
        original: Original | None = None,
    ) -> None:
        self._start(
            filepath, Workspace(filepath, _unwrapped(reference_model), custom_objects, original)
        )

    def _start(self, filepath: FilePath, workspace: Workspace) -> None:
        self.filepath, self._workspace, self._session = filepath, workspace, workspace.session
        self._weights: tuple[Checkpoint, Mapping[str, Tensor]] | None = None

    @classmethod
    def from_torch(cls, module: Any, inputs: Any, *, shapes: Any = None) -> Self:
        """Open a live PyTorch module, which `repair` then turns into a Keras model.

        The module is left as it was. It needs the `torch` extra.

        Args:
            module: A `torch.nn.Module`.
            inputs: An example: a tensor, a tuple of arguments, or a dict of keywords.
            shapes: Their shapes, in the same structure, with None for each size that is to stay
                free. By default only the batch is free.

        Returns:
            An editor.

        Example:
            >>> editor = KerasFileEditor.from_torch(net, (ids, mask), shapes=((None, None),) * 2)
            >>> editor.repair()
            >>> editor.save("model.keras")
        """
        try:
            from .importers.torch_modules import importing
        except ImportError:
            raise missing_extra("`from_torch`", "torch") from None
        read = functools.partial(importing.checkpoint_of, module, inputs, shapes)
        editor, name = cls.__new__(cls), type(module).__name__
        with progress.working("Exporting the module"):
            editor._start(name, Workspace(name, read=read))
        return editor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        model = "" if self._workspace.model is None else ", model"
        return f"KerasFileEditor({shown(os.fspath(self.filepath))!r}{model})"

    def close(self) -> None:
        """Release the file. Its tensors can no longer be read, and unsaved edits are lost."""
        self._workspace.close()

    # Read

    @property
    def config(self) -> dict[str, Any] | None:
        """The model's config, or None. Changes to it are edits, and are saved."""
        return self._session.document("config")

    @config.setter
    def config(self, value: dict[str, Any] | None) -> None:
        self._session.record(
            weight_edits.SetConfig(None if value is None else as_json(value, "config"))
        )

    @property
    def metadata(self) -> dict[str, Any] | None:
        """The Keras version and the date of saving, or None. Changes to it are saved."""
        return self._session.document("metadata")

    @property
    def object_metadata(self) -> dict[str, dict[str, Any]]:
        """A copy of each object's attributes, such as `{"/layers/dense": {"name": "head"}}`."""
        found = {}
        for path, node in self._view.root.walk():
            attributes = {**node.groups.get("", {}), **node.groups.get("vars", {})}
            attributes |= {"name": node.name} if node.name else {}
            if attributes:
                found[f"/{path or 'vars'}"] = {k: plain(value) for k, value in attributes.items()}
        return found

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """Every tensor by path, such as `layers/dense/0`. Read-only and lazy."""
        view = self._view
        if self._weights is None or self._weights[0] is not view:
            self._weights = view, MappingProxyType(addressing.TensorsByPath(view.root))
        return self._weights[1]

    @property
    def weights_dict(self) -> dict[str, Any]:
        """The tensors as nested dicts. Setting or deleting an entry is an edit, and is saved."""
        return self._session.weights_dict()

    # Show

    def summary(
        self,
        pattern: str | None = None,
        *,
        depth: int | None = None,
        stats: bool = False,
        weightless: bool = False,
        heatmaps: FilePath | bool | None = None,
        print_fn: Callable[[str], object] | None = None,
    ) -> None:
        """Print the file's objects and weights as a tree, with totals.

        Args:
            pattern: A glob over paths and layer names, such as `"*attention*"`.
            depth: How many levels of layers to show. 1 lists the top-level layers.
            stats: Also read each listed tensor, for its range, spread, zeros, NaN and Inf.
            weightless: Also list the layers that have no weights, and how all of them are wired.
            heatmaps: A `.png` or `.pdf` to draw each listed tensor in; True in a notebook.
            print_fn: Called with each line, in place of `print`.
        """
        found = summary_view.summarize(self._view, pattern, depth, stats=stats)
        for line in summary_view.lines(found, self._view, weightless=weightless):
            (print_fn or print)(line)
        if heatmaps:
            from .views import figures

            figures.heatmaps(self._view, found, None if heatmaps is True else as_path(heatmaps))

    def plot(self, path: str | None = None) -> Figure:
        """Draw a weight or a layer's weights, each as a heatmap and a histogram, or an overview.

        Args:
            path: A weight or a layer. None gives each layer's size and range of values.

        Returns:
            A matplotlib `Figure`. No screen is needed.

        Example:
            >>> editor.plot("layers/dense/0").savefig("kernel.png")
        """
        from .views import figures

        return figures.plot(self._view, path)

    def to_html(self, filepath: FilePath) -> None:
        """Write a report that needs no network. It shows the latest `compare` or `diff`.

        Args:
            filepath: The HTML file to write.
        """
        from .views import page

        page.write(self._workspace, as_path(filepath))

    def _repr_html_(self) -> str:
        from .views import page

        return page.framed(self._workspace)

    def widget(self) -> Any:
        """Make a notebook editor whose edits are this editor's. It needs the `notebook` extra.

        Returns:
            An anywidget; leave it at the end of a cell.
        """
        try:
            from .widget.editor_widget import EditorWidget
        except ImportError:
            raise missing_extra("`widget()`", "notebook") from None
        return EditorWidget(self, self._workspace)

    def ls(self, node: str | None = None, *, full: bool = False) -> None:
        """Print a graph's operators or layers, or one with its attributes, ends and consumers.

        Args:
            node: An operator's name, or its number in the list.
            full: Without `node`, print the whole model, with no array cut short.
        """
        from .views import listing

        found = listing.listing(operators.graph_of(self._view), node, full, self._view.label)
        for line in listing.lines(found, is_table=node is None and not full):
            print(line)

    def to_dot(self, filepath: FilePath | None = None) -> str:
        """Draw the object graph, with variables, optimizers and slots; of an export, its operators.

        Args:
            filepath: A `.dot` file to write, or a `.svg`, which needs Graphviz.

        Returns:
            The graph in the DOT language.
        """
        from .views import dot

        source = dot.source(self._view)
        if filepath is not None:
            dot.write(source, as_path(filepath))
        return source

    def snap(
        self, node: str, feed: Any, outdir: FilePath, *, format: str = "idx"
    ) -> dict[str, Path]:
        """Run a frozen graph or a Keras model, and write one node's inputs and outputs.

        Args:
            node: A graph's node, one tensor such as `"relu:0"`, or a Keras layer.
            feed: Arrays or `.npy` paths by input name; for a single input, just the one.
            outdir: The folder to write to.
            format: `"idx"` or `"npy"`.

        Returns:
            The file of each tensor, by the tensor's name.
        """
        from .verbs.snap import snap

        return snap(
            self._view, _text(node), feed, as_path(outdir), format, self._workspace.custom_objects
        )

    def export(self, filepath: FilePath, pattern: str | None = None) -> list[Path]:
        """Write tensors as `.safetensors`, `.npz`, `.npy` or `.idx`.

        `.npy` and `.idx` hold one tensor, so for several, `out.npy` becomes a folder `out/`.

        Args:
            filepath: The file to write.
            pattern: A glob over paths and layer names. By default, every tensor.

        Returns:
            The files that were written.
        """
        from .formats import arrays

        chosen = addressing.select(self._view, pattern).all_weights()
        tensors = {path: weight.tensor for path, weight in chosen.items()}
        return arrays.export(tensors, as_path(filepath), self._workspace.files)

    # Judge

    def compare(self, reference_model: Any = None, *, strict: bool = False) -> Comparison:
        """Print and return what loading the edited view would do. Nothing is loaded or changed.

        Args:
            reference_model: The model to load into. With none here or in the constructor, the
                file's own is built from its config, which answers "will `load_model` work?".
            strict: Count warnings as errors.

        Returns:
            A `Comparison`.

        Example:
            >>> editor.compare(model).raise_for_errors()
        """
        from .verbs.compare import compare_view

        found = compare_view(self._workspace, _unwrapped(reference_model), strict=strict)
        print("\n".join(comparison_view.lines(found)))
        return found.comparison

    def diff(self, other: Any, *, rtol: float = 0, atol: float = 0) -> Diff:
        """Print and return the differences from another checkpoint, in any format.

        Values differ where `abs(a - b) > atol + rtol * abs(b)`. NaN equals NaN.

        Args:
            other: A path, an editor or a model.
            rtol: The relative tolerance.
            atol: The absolute tolerance.

        Returns:
            A `Diff`.

        Example:
            >>> assert editor.diff("yesterday.keras", atol=1e-6).identical
        """
        from .verbs.diffing import laid_out_like

        files = Files()
        second = checkpoint_of(_unwrapped(other), files, self._view)
        result = Diff(self._view, laid_out_like(self._view, second), rtol, atol)
        files.release()  # `Diff.plot` opens them again.
        print(result)
        self._workspace.remember(result)
        return result

    def verify(
        self,
        other: Any = None,
        *,
        inputs: Any = None,
        expected: Any = None,
        rtol: float = 1e-3,
        atol: float = 1e-5,
    ) -> Verification:
        """Run the edited view and another side, and print and return whether they predict the same.

        The view runs in the model that it was repaired for, or else in its own. No model and no
        file is changed.

        Args:
            other: A path, an editor or a model, with its own weights. By default, the file as it
                was opened.
            inputs: Arrays, a list or dict of them, or a `.npy` or `.npz` path. By default, seeded
                ones that suit the model.
            expected: The outputs for `inputs` as recorded elsewhere, in place of `other`.
            rtol: The relative tolerance.
            atol: The absolute tolerance. At its default, a difference must also be under `rtol`
                times the largest output, so that tiny outputs do not all pass for equal.

        Returns:
            A `Verification`.

        Example:
            >>> editor.repair(model)
            >>> assert editor.verify().ok
        """
        from .verbs.verify import verify

        result = verify(self._workspace, _unwrapped(other), inputs, expected, rtol, atol)
        print(result)
        return result

    # Edit

    def derive(self, path: str) -> Derived:
        """Take a weight as it is now, to make others from. Nothing is read or changed.

        Args:
            path: The weight's path, or `layer/kernel`.

        Returns:
            A `Derived`, which any edit takes in place of an array.

        Example:
            >>> editor.replace_weight("head", "kernel", editor.derive("head/kernel") * 0.5)
        """
        found, tensor = addressing.find_tensor(self._view, path)
        return Derived(Taken(tensor, found))

    def add_object(self, object_path: str, weights: Mapping[Any, Any]) -> None:
        """Add an object. One that is already at the path is replaced, with a warning.

        Args:
            object_path: Its full path. Missing parents are made.
            weights: Arrays by key (`"0"`, `"1"`, ...), and dicts of the same for its sublayers.

        Example:
            >>> editor.add_object("layers/dense_1", {"0": kernel, "1": bias})
        """
        path = _text(object_path).strip("/")
        replaces = bool(path) and self._view.root.get(path) is not None
        step = list(nested_edits(path, _dict(weights)))
        if replaces:
            warn(f"{self._view.label}: `add_object` replaces the object at {path!r}.")
        self._session.record(*step)

    def add_weights(self, object_name: str, weights: Mapping[Any, Any]) -> None:
        """Add weights to an object, replacing any under the same keys.

        Args:
            object_name: The object.
            weights: Arrays by key.
        """
        tensors = {str(key): as_tensor(value) for key, value in _dict(weights).items()}
        self._session.record(weight_edits.AddWeights(self._find(object_name), tensors))

    def rename_object(self, object_name: str, new_name: str) -> None:
        """Give an object another key under the same parent.

        Args:
            object_name: The object.
            new_name: Its new last segment, which must be free.
        """
        self._session.record(weight_edits.RenameObject(self._find(object_name), _text(new_name)))

    def rename_weight(self, object_name: str, weight_name: str, new_name: str) -> None:
        """Give a weight another key.

        Args:
            object_name: The object.
            weight_name: The weight's key (`"1"`) or, where it is known, its name (`"bias"`).
            new_name: Its new key, which must be free.
        """
        place = self._find_weight(object_name, weight_name)
        self._session.record(weight_edits.RenameWeight(*place, str(new_name)))

    def delete_object(self, object_name: str) -> None:
        """Remove an object with all that it holds.

        Args:
            object_name: The object.
        """
        self._session.record(weight_edits.DeleteObject(self._find(object_name)))

    def delete_weight(self, object_name: str, weight_name: str) -> None:
        """Remove one weight. The others keep their keys.

        Args:
            object_name: The object.
            weight_name: The weight's key or name.
        """
        self._session.record(
            weight_edits.DeleteWeight(*self._find_weight(object_name, weight_name))
        )

    def move_object(self, object_name: str, new_path: str) -> None:
        """Move an object anywhere in the tree.

        Args:
            object_name: The object.
            new_path: Its new full path, which must be free. Missing parents are made.
        """
        self._session.record(
            weight_edits.MoveObject(self._find(object_name), _text(new_path).strip("/"))
        )

    def copy_object(self, object_name: str, new_path: str, *, source: Any = None) -> None:
        """Copy an object, with its assets but without its layer name.

        Args:
            object_name: The object.
            new_path: The copy's full path, which must be free.
            source: Where to copy from, if not this file: a path, an editor or a model.

        Example:
            >>> editor.copy_object("backbone", "layers/functional", source="pretrained.keras")
        """
        new_path = _text(new_path).strip("/")
        if source is None or source is self:
            return self._session.record(weight_edits.CopyObject(self._find(object_name), new_path))
        from .verbs.copy_object import copy_from

        copy_from(self._workspace, _unwrapped(source), object_name, new_path)

    def replace_weight(self, object_name: str, weight_name: str, value: Any) -> None:
        """Give a weight new values, keeping its shape and dtype.

        Args:
            object_name: The object.
            weight_name: The weight's key or name.
            value: An array of the same shape.
        """
        place = self._find_weight(object_name, weight_name)
        self._session.record(weight_edits.ReplaceWeight(*place, as_tensor(value)))

    def resize_weight(
        self, object_name: str, weight_name: str, shape: Sequence[int], *, fill: float = 0
    ) -> None:
        """Crop or pad a weight at the end of each axis; an LSTM's or GRU's gate by gate.

        Args:
            object_name: The object.
            weight_name: The weight's key or name.
            shape: The new shape, of the same rank.
            fill: The value of the new elements.

        Example:
            >>> editor.resize_weight("embedding", "0", (50_000, 64))
        """
        try:
            sizes, fill = tuple(map(operator.index, shape)), float(fill)
        except (TypeError, ValueError):
            raise KerasFileError(
                f"Expected a tuple of sizes and a number. Received: shape={shape!r}, fill={fill!r}"
            ) from None
        place = self._find_weight(object_name, weight_name)
        self._session.record(weight_edits.ResizeWeight(*place, sizes, fill))

    def cast(self, dtype: Any, pattern: str | None = None) -> None:
        """Store floating-point weights in another precision.

        Integers and quantized layers are left alone, and so is optimizer state unless the pattern
        matches nothing else. Keras casts the values to the model's dtype when it loads them.

        Args:
            dtype: `"float16"`, `"bfloat16"`, `"float32"` or `"float64"`.
            pattern: A glob over paths and layer names. By default, every model weight.
        """
        self._session.record(weight_edits.Cast(as_dtype(dtype).name, pattern))

    def strip_optimizer(self) -> None:
        """Remove all optimizer and metric state. The compile settings stay."""
        self._session.record(weight_edits.StripOptimizer())

    def rename_layer(self, layer_name: str, new_name: str) -> None:
        """Change a layer's Keras name, in the config too. Its path stays.

        Args:
            layer_name: The layer.
            new_name: A name that no other layer of the same model has.
        """
        from .edits import config_edits

        path = addressing.find_layer(self._view, layer_name)
        self._session.record(config_edits.RenameLayer(path, _text(new_name)))

    def replace_layer(self, layer_name: str, layer: Any) -> None:
        """Put a Keras 3 layer in a layer's place in the config. The name and saved weights stay.

        A frozen layer stays frozen.

        Args:
            layer_name: The layer's name, or its path.
            layer: The layer to use instead.

        Example:
            >>> editor.replace_layer("lambda", keras.layers.Rescaling(1 / 255))
            >>> editor.repair()
        """
        from .verbs.replace_layer import replace_layer

        replace_layer(self._workspace, _text(layer_name), layer)

    def rename_class(self, class_name: str, new_class: type | str) -> None:
        """Point a saved class at its new name, in the config and in its layers' keys.

        Args:
            class_name: The class's name, or its registered name, in the file.
            new_class: The class, or its registered name such as `"my_package>Block"`.
        """
        from .edits import config_edits
        from .runtime import built_ins

        address = built_ins.class_address(new_class)
        self._session.record(config_edits.RenameClass(_text(class_name), *address))
        if isinstance(new_class, type) and address[2]:
            self._workspace.custom_objects[address[2]] = new_class

    # Edit the model

    def to_python(self, filepath: FilePath | None = None, *, classes: bool = False) -> str:
        """Write the model as Keras code: a module whose `build()` makes it.

        `build().load_weights(path)` then loads the weights of the `.keras` file. For an old file,
        the code is that of the repaired model.

        Args:
            filepath: A `.py` file to write the code to as well.
            classes: Whether each rebuilt custom layer or PyTorch module becomes a Layer subclass
                again. The weights then have other keys, so `net.py` gets a `net.weights.h5`.

        Returns:
            The code.
        """
        from .verbs.source import source_of

        return source_of(self._workspace, None if filepath is None else as_path(filepath), classes)

    # Repair

    def plan_repair(
        self,
        reference_model: Any = None,
        *,
        hints: Mapping[Any, Any] | None = None,
        fill: float | None = None,
    ) -> Plan:
        """Work out the best repair without making it. No tensor data is read.

        Args:
            reference_model: The model to load into. With none here or in the constructor, the
                file is made to load in the installed Keras.
            hints: `{saved path: model path}` for layers, or weights, that are the same.
                None for the model path says that a saved layer is gone. A `*` matches in step on
                both sides. A tuple of model paths splits a layer, and one of saved paths fuses.
            fill: The value of what a resize adds. By default, the model's own values.

        Returns:
            The `Plan`, lossy or not.

        Raises:
            RepairError: If two answers tie, or there is none.
        """
        from .verbs import repair

        return repair.work_out(self._workspace, _unwrapped(reference_model), hints, fill).plan

    def apply(self, plan: Plan | History | FilePath) -> None:
        """Carry out a plan, whole or not at all. One `undo` takes it back.

        Args:
            plan: A `Plan`, the path of a saved one, or another editor's `history`.

        Raises:
            RepairError: If the plan was made for another kind of checkpoint.
        """
        from .verbs import repair

        if isinstance(plan, History):
            plan = plan.to_plan()
        repair.apply(plan if isinstance(plan, Plan) else Plan.load(as_path(plan)), self._workspace)

    def repair(
        self,
        reference_model: Any = None,
        *,
        allow: str | Iterable[str] = (),
        hints: Mapping[Any, Any] | None = None,
        fill: float | None = None,
        inputs: Any = None,
        expected: Any = None,
        signature: str | None = None,
    ) -> Plan:
        """Plan the best repair, prove it, and apply it if it is exact or its losses are allowed.

        The result is run against the file's graph, its `Original` or a recording, wherever there
        is one. `Plan.proof` says what stands behind it.

        Args:
            reference_model: As for `plan_repair`.
            allow: The losses to accept: `"drop"`, `"initialize"`, `"resize"`, `"cast"`.
            hints: As for `plan_repair`.
            fill: As for `plan_repair`.
            inputs: Real inputs, as for `verify`.
            expected: The outputs that were recorded for `inputs`. A repair that does not give them
                is refused, and of several answers that tie, the one that gives them is taken.
            signature: Which signature of a SavedModel or a TFLite model to rebuild.

        Returns:
            The `Plan` that was applied.

        Raises:
            RepairError: With the `allow` or `hints` that would settle it. The editor is as it was.

        Example:
            >>> print(editor.repair(model, allow="initialize"))
            >>> editor.save("fixed.keras")
        """
        from .verbs import repair

        has_recording = inputs is not None or expected is not None
        recorded = repair.Recorded(inputs, expected) if has_recording else None
        model = _unwrapped(reference_model)
        work = (
            "Rebuilding the model and running it against its source"
            if self._view.export.trace
            else None
        )
        with self._workspace.choosing(signature), progress.working(work):
            return repair.repair_view(self._workspace, model, allow, hints, fill, recorded)

    # Finish

    @property
    def history(self) -> History:
        """The edits so far, as a list. `history.save(path)` writes them as a plan."""
        return History(self._session.history(), self._session.states[0], self._session.stages)

    def undo(self) -> None:
        """Take back the latest call that edited the view."""
        self._session.undo()

    def load_into(self, model: Any) -> None:
        """Load the edited view into a model, assets included, with no file in between.

        It compares first. If that is not `ok`, it raises and the model is untouched.

        Args:
            model: A built Keras model.
        """
        from .verbs.load_into import load_view

        load_view(self._workspace, _unwrapped(model))

    def save(
        self,
        filepath: FilePath,
        *,
        reference_model: Any = None,
        zipped: bool = True,
        max_shard_size: float | None = None,
        keras_version: str | None = None,
    ) -> None:
        """Write the edited view. The target is at all times the old file or the new one.

        Args:
            filepath: A name that ends in `.keras`, `.weights.h5` or `.weights.json`, or a folder.
                It may be the file that was opened. Any other `.json` is a TensorFlow.js model, and
                `.onnx` goes through Keras's exporter.
            reference_model: The model that the weights now fit. If the edits changed which
                weights exist, or there is no config, a `.keras` or a folder gets its config.
            zipped: False writes a folder.
            max_shard_size: A shard's size in GiB, for `.weights.json` or a folder. A larger
                tensor gets a shard of its own.
            keras_version: The Keras that is to load it, from "2.10" on, if that is not the
                installed one. Keras 2 takes a name that ends in `.h5`.

        Raises:
            RepairError: If that reader cannot compute what the model does.

        Example:
            >>> editor.save("fixed.keras", reference_model=model)
            >>> editor.save("for_keras_2.h5", keras_version="2.15")
        """
        from .verbs.save import save

        target, model = as_path(filepath), _unwrapped(reference_model)
        save(
            self._workspace,
            target,
            model,
            keras_version,
            zipped=zipped,
            max_shard_size=max_shard_size,
        )

    def resave_weights(self, filepath: FilePath) -> None:
        """The same as `save(filepath)`, under the name that Keras's editor also has."""
        self.save(filepath)

    @property
    def _view(self) -> Checkpoint:
        return self._session.view

    def _find(self, object_name: str) -> str:
        return addressing.find_object(self._view, object_name)

    def _find_weight(self, object_name: str, weight_name: str) -> tuple[str, str]:
        path = self._find(object_name)
        return path, addressing.find_weight(self._view, path, weight_name)


def _unwrapped(model: Any) -> Any:
    """The operations take a `Workspace` where the user gives another editor."""
    return model._workspace if isinstance(model, KerasFileEditor) else model


def _text(name: Any) -> str:
    if not isinstance(name, str):
        raise KerasFileError(f"Expected a name or a path as a string. Received: {name!r}")
    return name


def _dict(weights: Any) -> Mapping[Any, Any]:
    if not isinstance(weights, Mapping):
        raise KerasFileError(
            "Expected `weights` as a dict of arrays by key, such as {'0': kernel, '1': bias}. "
            f"Received: {type(weights).__name__}"
        )
    return weights
