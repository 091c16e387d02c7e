"""From `train`'s arguments to a job. They are the command's flags, and go through the same resolution."""

import dataclasses
import os
import typing
from collections.abc import Mapping
from typing import Any

from truestep.config import hugging_face
from truestep.config.fields import choices, kinds
from truestep.config.job import Job
from truestep.config.repeats import state_file
from truestep.config.resolve import resolve_job
from truestep.config.stated import Stated
from truestep.data.readers.files import READER_SETTINGS
from truestep.errors import Wording
from truestep.jobs.flags import job_flags, refuse_missing, require_output_dir
from truestep.python.rows import is_path, sources_of

# The arguments that take an object, and the flag that each stands for.
_STANDS_FOR = {
    "train_data": "train_file",
    "eval_data": "validation_file",
    "test_data": "test_file",
    "model": "model_name_or_path",
    "tokenizer": "tokenizer_name",
}
_DATA = ("train_data", "eval_data", "test_data")


def wording(arguments: Mapping[str, Any]) -> Wording:
    """A flag is called by the name that the caller used, else by that of the argument which takes more."""
    homes = Stated(job_flags()).homes
    names = {flag: flag for flag in homes} | {f: name for name, f in _STANDS_FOR.items() if f not in arguments}
    phrases = {f"--{flag}": name for flag, name in names.items() if name != flag}
    for flag, group in homes.items():
        phrases |= {f"--{flag} {word}": f"{flag}={word!r}" for word in choices(typing.get_type_hints(group)[flag])}
    phrases |= {f"{verb} the same command": f"{own} the same call" for verb, own in (("Run", "Make"), ("run", "make"))}
    return Wording({flag: bool in kinds(group, flag) for flag, group in homes.items()}, phrases)


@dataclasses.dataclass(frozen=True)
class Call:
    job: Job
    stated: Stated
    model: Any  # where a loaded one is given


def resolve_call(arguments: Mapping[str, Any], world_size: int | None) -> Call:
    """`arguments` are those that are not None."""
    stated, own = Stated(job_flags()), Stated(job_flags())
    flags = {name: _plain(value) for name, value in arguments.items() if name not in ("config", *_STANDS_FOR)}
    origins = {flag: name for name, flag in _STANDS_FOR.items() if name in arguments}
    own.problems += [f"{name} and {flag} are one setting. Give one." for flag, name in origins.items() if flag in flags]
    flags |= {flag: _plain(arguments[name]) for flag, name in origins.items()}

    model, tokenizer = (_take_object(flags, flag) for flag in ("model_name_or_path", "tokenizer_name"))
    classes = None
    if model is not None:
        from truestep.python import loaded

        model = loaded.checked(model, has_tokenizer=tokenizer is not None or "tokenizer_name" in flags)
        flags, classes = loaded.implied_flags(model) | flags, loaded.label_names(model)
    if tokenizer is not None and not (hasattr(tokenizer, "convert_tokens_to_ids") or _is_processor(tokenizer)):
        own.problems.append(
            f"tokenizer is a {type(tokenizer).__name__}. Give a Hugging Face tokenizer, or a vision-language model's "
            "processor. For other models of images or audio, use `truestep.hf.Trainer`."
        )
    sources: dict[str, Any] = {}
    for name in _DATA:
        if name in arguments and not is_path(arguments[name]):
            sources |= (given := sources_of(name, arguments[name], classes))
            flags[_STANDS_FOR[name]] = list(given)

    config = os.fspath(arguments["config"]) if "config" in arguments else None
    stated.notices += state_file(stated, config) if config else []
    hugging_face.state_all(own, flags, lambda name: origins.get(name, name))
    stated.override(own)
    job = dataclasses.replace(resolve_job(stated, world_size, config), sources=sources, tokenizer=tokenizer)
    if sources and set(job.data.files) <= sources.keys():
        unused = [stated.origins[name] for name in READER_SETTINGS if stated[name] is not None]
        stated.problems += [f"{origin} applies to files, and the data is in memory. Drop it." for origin in unused]
    require_output_dir(job, stated)
    refuse_missing(job, stated)
    return Call(job, stated, model)


def _take_object(flags: dict[str, Any], flag: str) -> Any:
    return None if isinstance(flags.get(flag, ""), str) else flags.pop(flag)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple) and value and all(isinstance(each, str | os.PathLike) for each in value):
        return list(map(os.fspath, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_processor(given: Any) -> bool:
    return hasattr(given, "image_processor") and hasattr(given, "tokenizer")
