"""A checkpoint's objects, or a model's operators, as a Graphviz graph."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..analysis import slot_owners
from ..base import names
from ..base.errors import KerasFileError, warn
from ..edits import optimizer_slots
from ..formats import outputs
from ..model import operators
from ..model.checkpoint import Checkpoint, Weight, class_of
from ..model.export import GraphObject
from ..model.training_state import training_state
from ..tensors.tensor import dtype_name

_STYLES = {
    "object": 'shape=box, style="rounded,filled", fillcolor="#eeeeee"',
    "variable": 'shape=ellipse, style=filled, fillcolor="#cfe3f7"',
    "optimizer": 'shape=hexagon, style=filled, fillcolor="#ffd9a0"',
    "slot": 'shape=ellipse, style="filled,dashed", fillcolor="#fff3d6"',
}


def _quoted(*lines: object) -> str:
    """Graphviz gives meaning to backslashes and to entities, even inside quotes."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return (
        '"'
        + "\\n".join(names.printable(line)[:2000].translate(escapes) for line in lines if line)
        + '"'
    )


def _node(number: int, kind: str, label: list[object], tooltip: str = "") -> str:
    return (
        f"n{number} [label={_quoted(*label)}, tooltip={_quoted(tooltip or label[0])}, "
        f"class={kind}, {_STYLES[kind]}];"
    )


def _edge(start: int, end: int, label: str = "", is_slot: bool = False) -> str:
    return f"n{start} -> n{end} [label={_quoted(label)}{', style=dotted' * is_slot}];"


def _about(name: str, weight: Weight) -> str:
    return f"{name} {weight.tensor.shape} {dtype_name(weight.tensor.dtype)}"


def _tensorflow(checkpoint: Checkpoint, graph: Sequence[GraphObject]) -> Iterator[str]:
    weights = checkpoint.root.all_weights()
    labels = {index: key for item in reversed(graph) for key, index in item.children.items()}
    pairs = [(owner, *slot) for owner, item in enumerate(graph) for slot in item.slots]
    # Keras 3 records no slots. They are the optimizer's variables that are named after a weight.
    named = {
        name.replace("/", "_"): i for i, item in enumerate(graph) for name in item.values.values()
    }
    for owner, item in enumerate(graph):
        held = (
            graph[item.children["_variables"]].children.values()
            if "_variables" in item.children and not item.slots
            else ()
        )
        for index in held if "_iterations" in item.children else ():
            own = next(iter(graph[index].values.values()), "").removesuffix(":0")
            words = own.rpartition("/")[2].split("_")
            for cut in range(len(words) - 1, 0, -1):
                if (variable := named.get("_".join(words[:cut]))) is not None:
                    pairs.append((owner, variable, "_".join(words[cut:]), index))
                    break
    slot_names = {slot: name for _, _, name, slot in pairs}
    for index, item in enumerate(graph):
        is_optimizer = item.slots or {"_iterations", "iter", "beta1_power"} & item.children.keys()
        kind = (
            "slot"
            if index in slot_names
            else "variable"
            if item.values
            else "optimizer"
            if is_optimizer
            else "object"
        )
        about = "; ".join(
            _about(name or path, weights[path])
            for path, name in item.values.items()
            if path in weights
        )
        yield _node(index, kind, [slot_names.get(index) or labels.get(index, "root")], about)
        yield from (
            _edge(index, child, key if key != labels[child] else "")
            for key, child in item.children.items()
        )
    for owner, variable, name, slot in pairs:
        yield _edge(variable, slot, name, True)
        yield _edge(owner, slot, "", True)


def _keras(checkpoint: Checkpoint) -> Iterator[str]:
    checkpoint = optimizer_slots.settled(checkpoint, None)[0]
    root, state = checkpoint.root, training_state(checkpoint.root)
    numbers = {path: index for index, (path, _) in enumerate(root.walk())}
    variables = {path: len(numbers) + index for index, path in enumerate(root.all_weights())}
    for path, node in root.walk():
        parent, key = names.split(path)
        label: list[object] = [
            key or "model",
            node.name != key and node.name,
            node.is_object and class_of(path, node),
        ]
        yield _node(
            numbers[path], "optimizer" if state.get(path) == "optimizer" else "object", label, path
        )
        yield from [_edge(numbers[parent], numbers[path])] if path else ()
        for name, weight in node.weights.items():
            place = names.join(path, name)
            is_slot = state.get(path) == "optimizer" and bool(weight.tensor.shape)
            yield _node(
                variables[place],
                "slot" if is_slot else "variable",
                [weight.role or name],
                _about(place, weight),
            )
            yield _edge(numbers[path], variables[place], "", is_slot)
    found = (
        slot_owners.attribute(checkpoint, root["optimizer"].weights, lambda _: None)
        if "optimizer" in state
        else None
    )
    for (owner, _), key in found.keys().items() if found else ():
        if owner in variables:
            yield _edge(variables[owner], variables[f"optimizer/{key}"], "", True)


def _operators(checkpoint: Checkpoint) -> Iterator[str]:
    graph = operators.graph_of(checkpoint)
    made = {name: index for index, op in enumerate(graph.operators) for name in op.outputs}
    for index, op in enumerate(graph.operators):
        yield _node(
            index, "variable" if op.type.lower() == "const" else "object", [op.name, op.type]
        )
        for name in op.inputs:
            about = graph.tensors.get(name, {})
            if name not in made:
                made[name] = len(graph.operators) + len(made)
                yield _node(
                    made[name],
                    "variable",
                    [name[-40:]],
                    f"{name} {about.get('shape', '')} {about.get('dtype', '')}",
                )
            yield _edge(made[name], index)


def source(checkpoint: Checkpoint) -> str:
    if checkpoint.export.operators:
        body = _operators(checkpoint)
    elif not checkpoint.provenance.is_read_only:
        body = _keras(checkpoint)
    elif graph := checkpoint.export.objects:
        body = _tensorflow(checkpoint, graph)
    else:
        raise KerasFileError(
            "it is a name-based checkpoint, so it has no object graph. "
            "`summary` lists its variables.",
            file=checkpoint.label,
        )
    head = [
        "digraph checkpoint {",
        "rankdir=LR;",
        'node [fontname="Helvetica"];',
        'edge [fontname="Helvetica", fontsize=9];',
    ]
    return "\n".join([*head, *body, "}", ""])


def write(dot: str, target: Path) -> None:
    data = dot.encode()
    if target.suffix.lower() not in (".svg", ".dot", ".gv"):
        raise KerasFileError("expected a name that ends in .svg or .dot.", file=target)
    if target.suffix.lower() == ".svg":
        if program := shutil.which("dot"):
            done = subprocess.run([program, "-Tsvg"], input=data, capture_output=True, check=False)
            if done.returncode:
                raise KerasFileError(
                    f"Graphviz failed: {done.stderr.decode(errors='replace')[:300]}"
                )
            data = done.stdout
        else:
            target = target.with_suffix(".dot")
            warn(
                f"SVG needs Graphviz, whose `dot` is not on PATH. The graph is in {target} instead."
            )
    with outputs.replacing(target) as file:
        file.write(data)
