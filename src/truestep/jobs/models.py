"""A job's named models: the policy, and a reference or a teacher where its task needs one."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from truestep.config.as_json import as_json
from truestep.config.job import Job
from truestep.data.store.cache import config_digest, file_digest
from truestep.jobs.migrations import DAY, DEFAULTS
from truestep.jobs.policy import load_for
from truestep.jobs.prepare import PreparedData
from truestep.jobs.reference import (
    REFERENCE_CONTENT,
    TEACHER_CONTENT,
    content_of,
    load_frozen,
    load_reference,
    reference_of_run,
    stated_reference,
    stated_teacher,
)
from truestep.loop.state import LoopState
from truestep.models.kinds import ModelKind
from truestep.models.origin import commit_of, weights_fingerprint
from truestep.models.starting_point import StartingPoint
from truestep.tasks.inputs import REFERENCE, TEACHER, Models
from truestep.tasks.rollouts import PromptTask
from truestep.version import VERSION

# These settings cannot move the outputs. They name files whose content counts instead, shape a new adapter that adds
# nothing yet, or do not reach a forward pass.
_WITHOUT_EFFECT = re.compile(
    r"model_name_or_path|tokenizer_name|lora_(r|alpha|dropout)|compile.*|ddp_timeout|dataloader.*"
)


def models_for(
    job: Job, start: StartingPoint, data: PreparedData, state: LoopState, resumed: Mapping[str, Any] | None
) -> Models:
    """Says how to load the job's models. `resumed` is the stored run's identity on a resume, and otherwise None."""
    identity: dict[str, Any] = {} if data.task.has_former_defaults else {DEFAULTS: 2}
    identity |= {DAY: data.day} if data.day else {}
    identity |= {"max_pixels": job.data.max_pixels} if job.data.max_pixels else {}
    frozen, other, compares = dict[str, Any](), None, data.task.needs_reference(trains=job.run.do_train)
    if compares and (stated := data.task.settings.ref_model):
        other = stated_reference(job, start, stated)
        identity[REFERENCE_CONTENT] = content_of(other)
    elif compares and not job.run.do_train:
        other, frozen[REFERENCE] = reference_of_run(job, start, data.task.name), None
        state.notice(f"The reference is that of the run: {(other or start).name}.")
    elif compares and data.task.keeps_reference:
        other, frozen[REFERENCE] = None if job.model.lora_r and not start.adapter else start, None
    elif compares and start.adapter:
        state.notice(f"The reference for {start.adapter.folder} is the model with the adapter as it is now.")
    if other:
        frozen[REFERENCE] = functools.partial(load_reference, job, other, state)
    if name := data.task.teacher():
        teacher = stated_teacher(job, start, name)
        identity[TEACHER_CONTENT] = content_of(teacher)
        whole = dataclasses.replace(job.model, load_in_4bit=False)
        frozen[TEACHER] = functools.partial(load_frozen, dataclasses.replace(job, model=whole), teacher, state)

    def load_policy(kind: ModelKind) -> Any:
        model, own = load_for(job, start, kind, data, state, resumed)
        identity.update(own)
        return model

    def cache_key() -> Any:
        """Every setting of the model and the layout counts, unless it is listed as unable to move the outputs."""
        own = other or start
        files = [weights_fingerprint(own.name, own.revision), config_digest(own.config)]
        code = commit_of(own.name, own.revision) or sorted(map(file_digest, map(str, Path(own.name).glob("*.py"))))
        adapter = own.adapter.content if own.adapter and (other or not frozen) else None
        # New tokens get rows, and weights that the files lack are drawn from the seed.
        changes = [own.loaded and own.loaded.fingerprint, own.own_tokens, len(start.tokenizer), state.recipe.seed]
        flags = state.description["model"] | as_json(state.layout)
        settings = {name: value for name, value in flags.items() if not _WITHOUT_EFFECT.fullmatch(name)}
        in_effect = [state.ranks.device.type, bool(other), bool(job.model.lora_r), identity.get("load_in_4bit")]
        versions = [VERSION, *map(metadata.version, ("torch", "transformers", "peft"))]
        return [files, code, adapter, changes, settings, in_effect, versions, data.images and data.images.settings]

    is_switched_off = job.is_trls and not isinstance(data.task, PromptTask)  # as TRL does for preferences
    adapter_dropout = bool(job.model.lora_dropout and job.run.do_train and not is_switched_off)
    return Models(
        start.config, start.tokenizer, load_policy, frozen, identity, cache_key, start.revision, adapter_dropout
    )
