"""A reference or a teacher: another model than the one that is trained or scored."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

from truestep.config.job import Job, TokenizerSettings
from truestep.errors import UsageError
from truestep.jobs.policy import ADAPTER, WEIGHTS, is_in_4bit
from truestep.loop.record.own_files import read_record
from truestep.loop.state import LoopState
from truestep.models import loading
from truestep.models.kinds import LANGUAGE_MODEL
from truestep.models.origin import commit_of, weights_fingerprint
from truestep.models.starting_point import StartingPoint, starting_point

REFERENCE_CONTENT = "ref_model's content"  # in a run's identity
TEACHER_CONTENT = "the teacher's content"


def _named_by(flag: str, job: Job, name: str, revision: str | None = None) -> StartingPoint:
    trust = job.model.trust_remote_code
    try:
        return starting_point(
            TokenizerSettings(model_name_or_path=name, model_revision=revision, trust_remote_code=trust)
        )
    except UsageError as error:
        raise UsageError(str(error).replace("--model_name_or_path", flag)) from None


def stated_teacher(job: Job, start: StartingPoint, name: str) -> StartingPoint:
    found = _named_by("--teacher_model_name_or_path", job, name)
    if found.tokenizer.get_vocab() != start.tokenizer.get_vocab():
        raise UsageError(
            f"The teacher {name} has another vocabulary than the model, so their predictions cannot be compared. "
            "Choose one with the same tokenizer, or train on answers that it writes with `truestep generate`."
        )
    return found


def stated_reference(job: Job, start: StartingPoint, name: str, revision: str | None = None) -> StartingPoint:
    found = _named_by("--ref_model", job, name, revision)
    if not found.tokenizer.get_vocab().items() <= start.tokenizer.get_vocab().items():
        raise UsageError(f"The reference {name} has other tokens than the model. Give a --ref_model that has the same.")
    return found


def reference_of_run(job: Job, start: StartingPoint, task: str) -> StartingPoint | None:
    """Returns the reference model of a finished run, or None if that is the base under the run's adapter."""
    record = read_record(Path(name := str(job.model.model_name_or_path)))
    identity, stated = record.get("identity", {}), record.get("data", {}).get("ref_model")
    if record.get("task") != task or not (stated or WEIGHTS in identity):
        raise UsageError(
            f"{name} is no folder of a run with --task {task}, so its reference is unknown. Give --ref_model."
        )
    if start.adapter and not stated and ADAPTER not in identity:
        return None
    commit = None if stated or ADAPTER in identity else record["model_commit"]
    found = stated_reference(job, start, stated or record["model"]["model_name_or_path"], commit)
    if stated:
        is_same = identity[REFERENCE_CONTENT] == content_of(found)
    elif found.adapter:  # an adapter checks its base itself. Older runs know an adapter by its weights alone
        is_same = identity.get(ADAPTER) in (found.adapter.content, found.adapter.fingerprint)
    else:
        is_same = commit or identity[WEIGHTS] == weights_fingerprint(found.name, like=identity[WEIGHTS])
    if not is_same:
        raise UsageError(f"The reference of {name} has changed since that run. Restore it, or give --ref_model.")
    return found


def content_of(reference: StartingPoint) -> list[Any]:
    weights = commit_of(reference.name, reference.revision) or weights_fingerprint(reference.name)
    return [weights, reference.adapter and reference.adapter.content]


def load_reference(job: Job, reference: StartingPoint, state: LoopState, policy: Any) -> Any:
    """The reference is quantized if the policy is."""
    model_settings = dataclasses.replace(job.model, load_in_4bit=getattr(policy, "is_loaded_in_4bit", False))
    return load_frozen(dataclasses.replace(job, model=model_settings), reference, state, policy)


def load_frozen(job: Job, reference: StartingPoint, state: LoopState, policy: Any) -> Any:
    """Loads a model whole on every rank. It gets rows for new tokens, as the policy does."""
    config, adapter = copy.deepcopy(reference.config), reference.adapter
    config.get_text_config().vocab_size = max(map(loading.vocabulary_size, (config, policy.config)))
    model, absent = loading.load_model(
        reference.name,
        config,
        LANGUAGE_MODEL,
        dtype=state.runtime.dtype,
        trust_remote_code=job.model.trust_remote_code,
        revision=reference.revision,
        in_4bit=is_in_4bit(job, reference),
        quantization=adapter.quantization if adapter else None,
        device=state.ranks.device,
    )
    if absent:
        raise UsageError(f"{reference.name} lacks the weight {absent[0]}. Name a whole language model.")
    return (adapter.on(model) if adapter else model).to(state.ranks.device).requires_grad_(False).eval()
