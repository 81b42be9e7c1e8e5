"""A KerasHub preset as one checkpoint: the backbone at the root, and the task's head under `task/`.

KerasHub stores the head in a file of its own, with a config that repeats the backbone's.
"""

from __future__ import annotations

from dataclasses import replace

from .checkpoint import Checkpoint, Document, Node

TASK = "task"


def head_of(checkpoint: Checkpoint) -> Node | None:
    return checkpoint.root.get(TASK) if checkpoint.task_config else None


def without_head(checkpoint: Checkpoint) -> Checkpoint:
    if not head_of(checkpoint):
        return checkpoint
    root, baseline = (
        tree.with_node(TASK, None) if tree.get(TASK) else tree
        for tree in (checkpoint.root, checkpoint.baseline)
    )
    return replace(checkpoint, root=root, baseline=baseline)


def with_backbone(task_config: Document, backbone: Document) -> Document:
    settings = task_config.value.get("config")
    if not isinstance(settings, dict) or settings.get("backbone", backbone.value) == backbone.value:
        return task_config
    return Document.of({**task_config.value, "config": {**settings, "backbone": backbone.value}})


def is_adapter(checkpoint: Checkpoint) -> bool:
    """Whether it is a `.lora.h5`: a rank, and two factors for each layer by its number."""
    children = checkpoint.root.children
    return children.keys() == {"lora"} and "rank" in children["lora"].weights
