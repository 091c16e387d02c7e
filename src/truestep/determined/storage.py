"""A `DeepSpeedTrial`'s part of a checkpoint, besides the engines' tensors."""

import contextlib
import inspect
import json
import sys
from pathlib import Path
from typing import Any

from truestep.checkpoint import engine_state, format
from truestep.checkpoint.codec import decode, encode
from truestep.checkpoint.reader import Checkpoint, StoredEngine
from truestep.determined.callbacks import Hooks
from truestep.determined.context import DeepSpeedTrialContext, trial_state_of
from truestep.determined.loader import Position
from truestep.determined.trial import DeepSpeedTrial
from truestep.engines.agreement import failing_together
from truestep.engines.state import buffers
from truestep.errors import TrialError

CODE = "code"  # the user's script
RANKS = "ranks"  # RANKS/N.json: what differs from rank to rank
_STAGE_KEYS = ("groups", "scheduler_state")  # DeepSpeed drops the parameter groups that are empty on a stage


class Storage:
    def __init__(self, trial: DeepSpeedTrial, context: DeepSpeedTrialContext, hooks: Hooks) -> None:
        self._own = trial_state_of(context)
        self._trial, self._context, self._hooks = trial, context, hooks
        self._ranks, self._engines = context.distributed, self._own.engines
        self._scripts = _read_scripts(trial) if self._ranks.is_chief else {}  # now, as they may be edited in the run

    def check(self, stored: Checkpoint) -> None:
        if "topology" not in stored.state["source"] or list(stored.state["engines"]) != list(self._engines):
            raise TrialError(
                f"{stored.path} holds the engines {list(stored.state['engines'])}"
                f"{'' if 'topology' in stored.state['source'] else ' of a native Trial'}, and `wrap_model_engine` got "
                f"{list(self._engines)}. Wrap the same engines in the same order, or start afresh in another folder."
            )
        old, new = stored.state["source"]["model_parts"], self._model_parts()
        if old != new:
            raise TrialError(
                f"`fit` cannot resume {stored.path}: tensor or expert parallelism cut its models into {old} parts, "
                f"and these are in {new}. Only the model's code knows how to join them. Use the same degree."
            )

    def save(self, user_folder: Path, position: Position, furthest: Position) -> dict[str, Any]:
        """Writes this rank's files without a collective, so that a failure reaches the writer, which tells all."""
        folder = user_folder.parent
        checkpoint = {"callbacks": {name: each.state_dict() for name, each in self._hooks.named.items()}}
        self._hooks.fire("on_checkpoint_save_start", checkpoint)
        own: dict[str, Any] = {"checkpoint": encode(checkpoint, "a callback"), "position": position, "engines": {}}
        for name, engine in self._engines.items():
            description = engine_state.describe(engine)
            own["engines"][name] = {key: description[key] for key in _STAGE_KEYS} | {
                # DeepSpeed lets each rank's running statistics go their own way. The chief's are in the shards.
                "buffers": encode({} if self._ranks.is_chief else buffers(engine.model), "the model")
            }
        for subfolder in (format.USER, RANKS, CODE):
            (folder / subfolder).mkdir(exist_ok=True)
        self._trial.save(self._context, user_folder)
        (folder / RANKS / f"{self._ranks.rank}.json").write_text(json.dumps(own))
        for name, script in self._scripts.items():
            (folder / CODE / name).write_bytes(script)
        return {
            "position": furthest,
            "topology": self._topology(),
            "model_parts": self._model_parts(),
            "counters": {name: engine.counters() for name, engine in self._engines.items()},
        }

    def load(self, stored: Checkpoint, state: dict[str, Any]) -> Position:
        """On another topology, every rank resumes from the chief's own state."""
        is_same = state["topology"] == self._topology()
        own = json.loads((stored.home / RANKS / f"{self._ranks.rank if is_same else 0}.json").read_bytes())
        parts = {name: stored.engine(name) for name in self._engines}
        for name, part in parts.items():
            part.entry = part.entry | {key: own["engines"][name][key] for key in _STAGE_KEYS}
            self._check_fit(name, part)
        checkpoint = decode(own["checkpoint"])
        self._hooks.fire("on_checkpoint_load_start", checkpoint)
        for name, engine in self._engines.items():
            engine_state.restore(engine, parts[name])
            engine.restore_counters(state["counters"][name])
            for key, value in decode(own["engines"][name]["buffers"]).items():
                engine.model.get_buffer(key).detach().copy_(value)
        self._trial.load(self._context, stored.home / format.USER)
        for name, callback in self._hooks.named.items():
            if name in checkpoint["callbacks"]:
                callback.load_state_dict(checkpoint["callbacks"][name])
            else:
                self._context.notice(f"The checkpoint has no state for the callback {name!r}, which starts afresh.")
        return tuple(own["position"] if is_same else state["position"])

    def _check_fit(self, name: str, part: StoredEngine) -> None:
        engine = self._engines[name]
        held = set().union(*self._ranks.allgather([*engine.parameters, *buffers(engine.model)]))
        is_stateless = not any(entry.get("optimizer_state") for entry in part.tensors.values())
        for key, entry in part.tensors.items():  # a GAN may have left it frozen at the end of a batch
            if key in engine.parameters and (is_stateless or entry.get("optimizer_state")):
                entry["trained"] = engine.parameters[key].requires_grad
        with failing_together(self._ranks):
            engine_state.check_fit(engine, part, whole_model=False, error=TrialError)
            if extra := sorted(part.tensors.keys() - held):
                raise TrialError(
                    f"The checkpoint does not fit {name!r}: the engine given to `wrap_model_engine` has no {extra[0]}. "
                    "Build it as the stored run did, or start afresh in another folder."
                )

    def _topology(self) -> list[int]:
        return [self._ranks.size, *(engine.replica[1] for engine in self._engines.values())]

    def _model_parts(self) -> list[int]:
        return [engine.parts for engine in self._engines.values()]


def _read_scripts(trial: object) -> dict[str, bytes]:
    """The main script and the trial's own module, where they are files."""
    scripts: dict[str, bytes] = {}
    for owner in (type(trial), sys.modules["__main__"]):
        with contextlib.suppress(TypeError, OSError):
            path = Path(inspect.getfile(owner))
            scripts.setdefault(path.name, path.read_bytes())
    return scripts
