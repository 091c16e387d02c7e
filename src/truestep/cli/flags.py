"""The flag parser that every command shares, derived from the settings' dataclasses.

    parser = FlagParser("export", "Write a checkpoint as a model folder.", [ExportSettings])
    parser.add_argument("checkpoint")
    stated, options = parser.parse(argv)
    settings = stated.build(ExportSettings)  # and options.checkpoint, options.json

A command that takes a whole job passes `job_flags()`, and gives `stated` to `resolve_job`.
"""

import argparse
import dataclasses
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from typing_extensions import override

from truestep.config import hugging_face
from truestep.config.fields import Settings, choices, hints_of, kinds, suggestion
from truestep.config.job import DataSettings, ReaderSettings
from truestep.config.repeats import settle_repeats, state_file
from truestep.config.stated import Stated
from truestep.errors import UsageError
from truestep.launch.environment import read_placement

_BOOLEANS = ("true", "false", "yes", "no", "1", "0")


class _Recorded(argparse.Action):
    """Keeps every use of a flag, where argparse keeps the last."""

    @override
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        namespace.uses.append((self.dest, values))


class FlagParser(argparse.ArgumentParser):
    def __init__(
        self,
        command: str,
        description: str,
        groups: Sequence[type[Settings]],
        *,
        usage: str = "[flags]",
        common_flags: bool = True,
    ) -> None:
        prog = f"truestep {command}"
        super().__init__(prog=prog, description=description, usage=f"{prog} {usage}", allow_abbrev=False)
        self.register("action", None, _Recorded)
        self.groups = tuple(groups)
        self._switches: set[str] = set()
        self._names: list[str] = []
        if common_flags:
            self.add_argument("--config", metavar="FILE", help="A YAML file of these settings. Flags override it.")
            self.add_argument("--json", type=_is_true, default=False, metavar="[BOOL]", help="Print one JSON object.")
            self._switches.add("json")
        of_reader = vars(ReaderSettings())
        for group in groups:
            section = self.add_argument_group((group.__doc__ or "").partition(".")[0])
            # The reader's settings come after those of the group that inherits them.
            for field in sorted(dataclasses.fields(group), key=lambda field: field.name in of_reader):
                if field.name not in self._names:
                    self._add_setting(section, group, field)
        for name in hugging_face.other_names(Stated(groups)):
            self.add_hidden(name, is_switch=name in hugging_face.SWITCHES and name != "fsdp")

    def _add_setting(self, section: Any, group: type[Settings], field: dataclasses.Field[Any]) -> None:
        allowed = kinds(group, field.name)
        if bool in allowed:
            self._switches.add(field.name)
        self._names.append(field.name)
        section.add_argument(
            f"--{field.name}",
            default=argparse.SUPPRESS,
            nargs="+" if tuple in allowed else "?" if field.name == "token" else None,
            const="true" if field.name == "token" else None,  # in Trainer's scripts, a bare one means the stored token
            metavar=value_hint(group, field.name).replace("...", ""),
            help=describe(group, field).replace("%", "%%"),
        )

    def add_hidden(self, name: str, *, is_switch: bool) -> None:
        """Accepts another tool's flag, bare or with a value, and leaves it out of the help."""
        self._names.append(name)
        if is_switch:
            self._switches.add(name)
        self.add_argument(f"--{name}", nargs="?", const="true", default=argparse.SUPPRESS, help=argparse.SUPPRESS)

    @override
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def parse(self, argv: Sequence[str]) -> tuple[Stated, argparse.Namespace]:
        """The settings that the flags and `--config` state, and the arguments that the command added itself."""
        if DataSettings in self.groups and argv and re.fullmatch(r"[^-].*\.ya?ml", argv[0], re.IGNORECASE):
            argv = ["--config", *argv]
        given, options, repeats = self.parse_raw(argv)
        stated, flags = Stated(self.groups), Stated(self.groups)
        if path := getattr(options, "config", None):
            repeats += state_file(stated, path)
        hugging_face.state_all(flags, given, lambda name: f"--{name}")
        stated.override(flags)
        if DataSettings in self.groups:  # a job shows and records its notices
            stated.notices += repeats
        elif repeats and ((placement := read_placement()) is None or placement.rank == 0):
            print(*repeats, sep="\n", file=sys.stderr)
        return stated, options

    def parse_raw(self, argv: Sequence[str]) -> tuple[dict[str, Any], argparse.Namespace, list[str]]:
        """The settings' values as they were typed, the command's own arguments, and notices of repeated flags."""
        options, unknown = self.parse_known_args(self._normalised(argv), argparse.Namespace(uses=[]))
        known = [option[2:] for action in self._actions for option in action.option_strings if option.startswith("--")]
        flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        if flags:
            lines = [f"Unknown flag {flag}.{suggestion(flag.lstrip('-'), known, '--')}" for flag in flags]
            raise UsageError(f"{' '.join(lines)} See `{self.prog} --help`.")
        if unknown:
            self.error(f"unexpected argument {unknown[0]!r}: it belongs to no flag")
        values, repeats = settle_repeats(vars(options).pop("uses"), Stated(self.groups).homes, lambda name: f"--{name}")
        vars(options).update({name: value for name, value in values.items() if name not in self._names})
        return {name: value for name, value in values.items() if name in self._names}, options, repeats

    def split_at_command(self, argv: Sequence[str], short: Mapping[str, str]) -> tuple[list[str], list[str]]:
        """For a launcher: its own flags, and the rest from the first word that is no flag's value."""
        takes_value = {flag for action in self._actions if action.nargs != 0 for flag in action.option_strings}
        index = 0
        while index < len(argv) and argv[index].startswith("-"):
            flag = _canonical(short.get(argv[index], argv[index]))
            following = argv[index + 1] if index + 1 < len(argv) else "--"
            if flag[2:] in self._switches:
                index += following.lower() in _BOOLEANS
            elif flag in takes_value:
                index += not following.startswith("--")
            index += 1
        return [short.get(word, word) for word in argv[:index]], list(argv[index:])

    def _normalised(self, argv: Sequence[str]) -> list[str]:
        """Spells flags with underscores, and gives each bare switch a value so that it swallows no positional."""
        words = [_canonical(word) for word in argv]
        for index, (word, following) in enumerate(zip(words, [*words[1:], ""], strict=False)):
            if word.startswith("--") and word[2:] in self._switches and following.lower() not in _BOOLEANS:
                words[index] = f"{word}=true"
        return words


def value_hint(group: type[Settings], name: str) -> str:
    allowed = kinds(group, name)
    hints: dict[Any, str] = {bool: "[BOOL]", tuple: "WORD...", float: "X", int: "N", str: "TEXT", dict: "JSON"}
    return next((hint for kind, hint in hints.items() if kind in allowed), "CHOICE")


def describe(group: type, field: dataclasses.Field[Any]) -> str:
    """A setting's help, with its choices and default."""
    text = field.metadata["help"]
    if known := choices(hints_of(group)[field.name]):
        text += f" One of: {', '.join(known)}."
    if field.default not in (None, ()) and field.default is not False:
        default = " ".join(field.default) if isinstance(field.default, tuple) else str(field.default).lower()
        text += f" Default: {default}."
    return text


def _canonical(word: str) -> str:
    if not word.startswith("--") or " " in word.partition("=")[0]:
        return word
    name, equals, value = word[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


def _is_true(word: str) -> bool:
    if word.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError("it should be true or false")
    return word.lower() in ("true", "yes", "1")
