"""A model card, from a run's record. Its last line holds a checksum, which tells whether anyone has edited it."""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash
import yaml

from truestep.config.job import ModelSettings
from truestep.config.recipe import Recipe
from truestep.inference.precision import CARD_KEY, precision_in
from truestep.loop.record.own_files import TEST_RESULTS

CARD = "README.md"
_SEAL = "<!-- Written by truestep, which replaces this card only while it is unedited. "
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_ALWAYS_SHOWN = ("global_batch_size", "learning_rate", "optim", "lr_scheduler_type", "seed")
_MOST_LABELS = 100


def model_card(record: Mapping[str, Any], step: int, scores: Mapping[str, Any], *, is_adapter: bool) -> bytes:
    """Writes the card. A script's record, or a checkpoint's state, has only some of the facts that it can show."""
    record = _without_paths(record)
    model, data, precision = record.get("model", {}), record.get("data", {}), precision_in(record)
    base = record.get("base_model") or model.get("model_name_or_path")
    start, commit = model.get("model_name_or_path"), record.get("model_commit")
    dataset = data.get("dataset_name")
    metadata = {
        "library_name": "peft" if is_adapter else "transformers" if base else None,
        "base_model": base if commit else None,  # the Hub refuses a card that names a folder here
        "datasets": [dataset] if dataset in record["on_the_hub"] else None,
        "tags": ["truestep"],
        CARD_KEY: precision,
    }
    facts = {
        "Base model": base,
        "Its commit": commit,
        "Continued from": start if start != base else None,
        "Task": record.get("task"),
        "Step": f"{step} of {record['total_steps']}" if record.get("total_steps") else step,
        "Computed in": precision and precision.replace("no", "fp32"),
    }
    usual = vars(Recipe()) | vars(ModelSettings()) | {"model_name_or_path": start}
    settings = {**record.get("recipe", {}), **model}
    recipe = {name: value for name, value in settings.items() if name in _ALWAYS_SHOWN or value != usual.get(name)}
    sections = {
        "Scores": _items({name: float(f"{x:.6g}") if isinstance(x, float) else x for name, x in scores.items()}),
        "Data": _items(data),
        "Labels": _labels(record.get("identity", {}).get("labels")),
        "Recipe": _items(recipe),
        "Command": _fenced(shlex.join(record["command"])) if record.get("command") else "",
        "Versions": _items(record.get("versions", {})),
    }
    parts = [
        f"---\n{yaml.safe_dump({name: value for name, value in metadata.items() if value}, sort_keys=False)}---",
        f"# {'An adapter' if is_adapter else 'A model'} trained with truestep",
        "\n".join(f"- {name}: {_code(value)}" for name, value in facts.items() if value is not None),
        *(f"## {title}\n\n{text}" for title, text in sections.items() if text),
    ]
    return _sealed("".join(f"{part}\n\n" for part in parts).encode())


def _without_paths(record: Mapping[str, Any]) -> dict[str, Any]:
    """A card is for others, so a path or a URL shows only its last part. `on_the_hub` lists the names that stay."""
    settings = {name: value for group in ("model", "data", "run") for name, value in record.get(group, {}).items()}
    named = [settings.get(name) for name in ("tokenizer_name", "chat_template", "dataset_name", "hub_model_id")]
    on_the_hub = [name for name in named if name and _HUB_NAME.fullmatch(name) and not os.path.lexists(name)]
    on_the_hub += [record["base_model"]] if record.get("model_commit") else []

    def shortened(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: shortened(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(shortened, value))
        if not isinstance(value, str) or "/" not in value or value in (*on_the_hub, settings.get("source_prefix")):
            return value
        flag, path = re.fullmatch(r"(--\w[\w-]*=)?(.*)", value, re.DOTALL).groups("")  # type: ignore[union-attr]
        return flag + (path if path in on_the_hub else PurePosixPath(path).name or path)

    shown = {name: shortened(record[name]) for name in ("model", "data", "base_model", "command") if name in record}
    return {**record, **shown, "on_the_hub": on_the_hub}


def facts_of(card: bytes) -> bytes:
    """Returns the card's start, which has the step and the scores."""
    return card.partition(b"\n## Data\n")[0]


def scores_on_test_file(run: Path, record: Mapping[str, Any]) -> dict[str, Any]:
    """Reads the final model's scores on the test file, if the run has any."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads((run / TEST_RESULTS).read_bytes()) if TEST_RESULTS in record.get("files", ()) else {}
    return {}


def is_card(content: bytes) -> bool:
    """Whether truestep wrote this card, even if someone has edited it since."""
    return _SEAL.encode() in content


def is_unedited(content: bytes) -> bool:
    return content == _sealed(content.rpartition(_SEAL.encode())[0])


def _sealed(body: bytes) -> bytes:
    return body + f"{_SEAL}{xxhash.xxh3_64_hexdigest(body)} -->\n".encode()


# Users' text is always code, in which Markdown and HTML mean nothing. In a table, a `|` still would.


def _items(values: Mapping[str, Any]) -> str:
    return "\n".join(f"- {_code(name)}: {_code(value)}" for name, value in values.items() if value not in (None, []))


def _labels(labels: Any) -> str:
    if not isinstance(labels, list):
        return ""
    more = [f"and {len(labels) - _MOST_LABELS:,} more"] if len(labels) > _MOST_LABELS else []
    return ", ".join([*map(_code, labels[:_MOST_LABELS]), *more])


def _code(value: Any) -> str:
    is_plain = isinstance(value, str) and value.strip()
    text = _printable(value if is_plain else json.dumps(value, ensure_ascii=False))
    ticks, space = _longer_ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{space}{text}{space}{ticks}"


def _fenced(command: str) -> str:
    ticks = _longer_ticks(command, 3)
    return "\n".join([f"{ticks}sh", *map(_printable, command.split("\n")), ticks])


def _longer_ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _printable(text: Iterable[str]) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
