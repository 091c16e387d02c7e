"""The start-up checks of the layouts for long rows: a row that is split among ranks, and an MLP in tiles."""

from truestep.engines.ranks import Ranks
from truestep.errors import UsageError
from truestep.loop.state import LoopState
from truestep.models.forward.check import Check
from truestep.models.forward.paths import ForwardPath
from truestep.models.forward.probe import Probe
from truestep.models.forward.tiles import mlp_of

_CHECKED_TILE = 7  # tokens, so that the check's examples fill several tiles


def fit_to_long_rows(path: ForwardPath, check: Check, state: LoopState, *, is_policy: bool = True) -> None:
    """Gives `path` what the layout asks for. A frozen model that cannot have it runs as it is, with a notice."""
    layout, name = state.layout, type(path.model).__name__

    def refuse(flag: str, objection: str) -> None:
        if is_policy:
            raise UsageError(f"{name} cannot have --{flag}, as {objection}. Drop it.")
        state.notice(f"The frozen {name} runs without --{flag}, as {objection}.")

    if layout.sequence_parallel_size > 1 and (objection := _split(path, check, state.ranks.mesh.sequence)):
        refuse("sequence_parallel_size", objection)
    if layout.mlp_tile_tokens and (objection := _tile(path, check, layout.mlp_tile_tokens)):
        refuse("mlp_tile_tokens", objection)


def objection_to_long_rows(path: ForwardPath) -> str | None:
    config = path.model.config
    if config.is_encoder_decoder or not (path.model.can_generate() or hasattr(path.model, "score")):
        return "it is no causal model"
    if not path.shape.packed:
        return "it is not packed"
    return "its head is of an unusual kind" if path.shortcut == "own" else None


def _split(path: ForwardPath, check: Check, ranks: Ranks) -> str | None:
    if objection := objection_to_long_rows(path):
        return objection
    if (heads := getattr(path.model.config.get_text_config(), "num_attention_heads", 1)) < ranks.size:
        return f"each of {ranks.size} ranks needs an attention head, and it has {heads}"
    with check.quietly():
        probe, path.peers = Probe(path, check), ranks
    if objection := _differences(probe):
        path.peers = None
    return objection


def _tile(path: ForwardPath, check: Check, tokens: int) -> str | None:
    if objection := objection_to_long_rows(path):
        return objection
    if not any(map(mlp_of, path.blocks)):
        return "its blocks have no MLP that is a module of its own"
    with check.quietly():
        probe, path.tile_tokens = Probe(path, check), _CHECKED_TILE
    objection = _differences(probe)
    path.tile_tokens = None if objection else tokens
    path.switch(path.shortcut, packed=True)
    return objection


def _differences(probe: Probe) -> str | None:
    return probe.objection(probe.path.shortcut, packed=True, first_position=probe.path.shape.first_position)
