"""What a flag means when it is given more than once."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from truestep.config import hugging_face, trl
from truestep.config.fields import Settings, coerce, kinds
from truestep.config.files import read_yaml
from truestep.config.stated import Stated
from truestep.errors import UsageError

_SEVERAL_FILES = "To read several files, give their folder or a quoted glob."
# These choose rows, so that an overridden value would be data that is never read. Each has its remedy.
_CHOOSE_ROWS = {
    **dict.fromkeys(("input_file", "sample_prompts"), _SEVERAL_FILES),
    **dict.fromkeys(
        ("dataset_name", "dataset_config_name", "task_name", "sheet_name"),
        "To read several, save each as a file, and give their folder.",
    ),
    "prompt": "For several prompts, give --input_file.",
}


def settle_repeats(
    given: Iterable[tuple[str, Any]], homes: Mapping[str, type[Settings]], origin: Callable[[str], str]
) -> tuple[dict[str, Any], list[str]]:
    """One value for each name, and notices. A list gathers its values, and elsewhere the last overrides."""
    by_name: dict[str, list[Any]] = {}
    for name, value in given:
        by_name.setdefault(name, []).append(value)
    settled, notices = {name: values[-1] for name, values in by_name.items()}, []
    for name, values in by_name.items():
        home, last = homes.get(name), values[-1]
        others = [value for value in values[:-1] if _meaning(home, name, value) != _meaning(home, name, last)]
        are_weights = name.endswith("_weights") and name != "master_weights"  # of which equal ones count too
        if not others and (not are_weights or len(values) == 1):
            continue
        repeated, dropped = f"{origin(name)} is given {len(values)} times", ", ".join(map(_shown, others))
        if name == "token":
            continue
        if name in _CHOOSE_ROWS:
            raise UsageError(
                f"{repeated}, and takes one value: {dropped} would be lost to {last}. Keep one. {_CHOOSE_ROWS[name]}"
            )
        # A list that says none cannot be added to, and a second loss is meant to take the first one's place.
        is_replaced = name == "loss_type" or any(_shown(value).lower() == "none" for value in values)
        if home and tuple in kinds(home, name) and not is_replaced:
            words = [word for value in values for word in _words(value)]
            settled[name] = words if are_weights else list(dict.fromkeys(words))
            notices.append(f"{repeated}, so all of these are used: {_shown(settled[name])}.")
        else:
            notices.append(f"{repeated}, so the last is used: {_shown(last)}, not {dropped}.")
    return settled, notices


def _meaning(home: type[Settings] | None, name: str, value: Any) -> Any:
    """So that 1e-3 is 0.001, and ./a.csv is a.csv."""
    try:
        value = coerce(home, name, value) if home else {"true": True, "false": False}.get(str(value).lower(), value)
    except UsageError:  # the last value is checked later, and the others are not used
        return value
    return list(map(os.path.normpath, _words(value))) if name.endswith("_file") else value


def _words(value: Any) -> list[str]:
    return [str(word) for word in (value if isinstance(value, list | tuple) else [value])]


def _shown(value: Any) -> str:
    return " ".join(_words(value))


def state_file(stated: Stated, path: str) -> list[str]:
    """States what a YAML file of settings gives. Returns notices of repeated keys."""
    keys = [(key.replace("-", "_"), value) for key, value in read_yaml(path).items()]
    in_file, repeats = settle_repeats(keys, stated.homes, lambda name: f"{name} in {path}")
    in_file = trl.translated(in_file, stated, lambda name: f"{name} in {path}")
    hugging_face.state_all(stated, in_file, lambda name: f"{name} in {path}")
    return repeats
