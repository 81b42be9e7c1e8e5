"""Whether to take Keras's own pairing of the layers, or to search for another."""

from __future__ import annotations

from ..analysis.compare import compare
from ..analysis.loading import Loading
from ..model.checkpoint import Checkpoint
from ..model.live import LiveModel
from ..model.training_state import weight_places, without_state
from ..runtime.reference import Reference
from .evidence import Evidence
from .hints import Hints
from .pairing import Match, Pairing
from .parts import SublayerOrder


def in_place(saved: Checkpoint, model: Checkpoint) -> list[Match]:
    """The pairs that Keras's own load makes."""
    wanted = dict(without_state(model.root).walk())
    return [
        Match(source, target, [(k, k) for k in wanted[target].weights], Evidence.KERAS_LOADER)
        for target, source in Loading(saved, model).sources.items()
        if target in wanted and saved.root.get(source)
    ]


def _from_newer_keras(saved: Checkpoint, model: LiveModel) -> Hints:
    """Hints for a file from a Keras that saves lists inside lists, where the installed one does
    not.

    The installed Keras looks for those layers elsewhere. The hints are given only if moving them
    there makes the whole file fit.
    """
    root, newer = without_state(saved.root), model.newer_paths
    moves = {
        old: new
        for old, new in newer.items()
        if root.get(old) and not root.get(new) and root[old].holds_data()
    }
    for old, new in moves.items():
        root = root.with_node(new, root.get(old)).with_node(old, None)
    if not moves or not compare(saved.with_root(root), model).ok:
        return {}
    layers = root["layers"].children.items() if root.get("layers") else ()
    stayed = (f"layers/{key}" for key, node in layers if node.holds_data())
    return {**{path: path for path in stayed if path not in moves.values()}, **moves}


def pairing_with(
    saved: Checkpoint, model: Reference, sublayer_order: SublayerOrder = None
) -> Pairing:
    described = None if saved.config_source == "outdated" else saved.config
    wanted = model.documents[0] if model.documents else None
    return Pairing(saved, model.checkpoint, (described, wanted), sublayer_order)


def fits_in_place(pairing: Pairing, pairs: Hints) -> bool:
    """Whether Keras would load the file as it is, and would make these same pairs in doing so."""
    saved = pairing.saved
    if any(source != target for source, target in pairs.items()):
        return False
    return compare(saved.with_root(without_state(saved.root)), pairing.model).ok


def choose(pairing: Pairing, hints: Hints) -> list[Match]:
    """Keras's own pairs if the file fits and no evidence is against them. Otherwise, the best."""
    saved, model = pairing.saved, pairing.model
    if hints or not compare(saved.with_root(without_state(saved.root)), model).ok:
        return pairing.matches(hints or _from_newer_keras(saved, model))
    loaded = in_place(saved, model)
    moves = {match.source: match.target for match in loaded}
    # Whoever has moved weights by hand until they fit means them to be there.
    is_arranged_by_hand = weight_places(saved.root) != weight_places(saved.baseline)
    return loaded if is_arranged_by_hand or pairing.agrees_with(moves) else pairing.matches({})
