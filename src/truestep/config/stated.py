"""Settings as their sources state them, each with its origin, before defaults fill the rest."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

from truestep.config.fields import Settings, coerce
from truestep.errors import UsageError

Group = TypeVar("Group", bound=Settings)


class Stated:
    """Collects problems instead of raising them, so that the user sees them all at once."""

    def __init__(self, groups: Iterable[type[Settings]]) -> None:
        self.groups = tuple(groups)
        self.homes: dict[str, type[Settings]] = {}  # the first group that has each setting
        for group in self.groups:
            self.homes |= {field.name: group for field in dataclasses.fields(group) if field.name not in self.homes}
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {}
        self.notices: list[str] = []
        self.problems: list[str] = []
        self.precisions_off: dict[str, str] = {}  # as by `--bf16 false`, each with its origin
        self.is_trls = False  # the settings' file was written for TRL's command line
        self.counts_completions = False  # the batch sizes are TRL's, which count a prompt's completions

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def __getitem__(self, name: str) -> Any:
        """The stated value, else the default."""
        return self.values[name] if name in self.values else getattr(self.homes[name], name)

    def describe(self, name: str) -> str:
        return f"{name} = {self[name]} from {self.origins.get(name, 'the default')}"

    def state(self, name: str, value: Any, origin: str) -> None:
        """Records a value. One that contradicts an earlier one is a problem."""
        try:
            value = coerce(self.homes[name], name, value, origin)
        except UsageError as error:
            self.problems.append(str(error))
            return
        if name not in self:
            self.values[name], self.origins[name] = value, origin
        elif self.values[name] != value:
            self.conflict(name, f"{value} from {origin}")

    def conflict(self, name: str, other: str) -> None:
        self.problems.append(f"{self.describe(name)} contradicts {other}. Drop one, or make them agree.")

    def fill(self, name: str, value: Any, origin: str) -> None:
        """Records a value where none is stated."""
        if name not in self:
            self.state(name, value, origin)

    def replace(self, name: str, value: Any, origin: str) -> None:
        self.drop(name)
        self.state(name, value, origin)

    def drop(self, name: str) -> None:
        self.values.pop(name, None)
        self.origins.pop(name, None)

    def override(self, stronger: "Stated") -> None:
        if self.values.get("mixed_precision") in stronger.precisions_off:
            self.drop("mixed_precision")
        self.precisions_off = ({} if "mixed_precision" in stronger else self.precisions_off) | stronger.precisions_off
        self.values |= stronger.values
        self.origins |= stronger.origins
        self.notices += stronger.notices
        self.problems += stronger.problems

    def raise_problems(self) -> None:
        problems = list(dict.fromkeys(self.problems))
        if len(problems) > 1:
            raise UsageError("\n  - ".join([f"The settings have {len(problems)} problems:", *problems]))
        if problems:
            raise UsageError(problems[0])

    def build(self, group: type[Group]) -> Group:
        self.raise_problems()
        names = [field.name for field in dataclasses.fields(group)]
        return group.from_flags({name: self.values[name] for name in names if name in self})
