"""Reads settings files, as editors really save them, into plain mappings."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar

import hjson
import yaml
from typing_extensions import override

from truestep.config.encoding import detect_encoding
from truestep.errors import UsageError, first_line


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars. PyYAML's own, from 1.1, read `no` and `off` as false and `1e-4` as text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    @override
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def load_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


def read_yaml(path: str) -> dict[str, Any]:
    try:
        return _read_mapping(path, load_yaml)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {first_line(error)}.") from None


def read_json(path: str) -> dict[str, Any]:
    """Reads it with DeepSpeed's own parser, which allows comments and trailing commas."""

    def without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise UsageError(f"{path} gives {key} twice. Keep one.")
            mapping[key] = value
        return mapping

    try:
        return _read_mapping(path, lambda text: hjson.loads(text, object_pairs_hook=without_repeats))
    except hjson.HjsonDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}.") from None
    except (IndexError, OverflowError):  # hjson, on a file that ends inside a comment or holds 1e999
        raise UsageError(f"{path} is not valid JSON: it has an unfinished comment or too large a number.") from None


def read_text(path: str) -> str:
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    return content.decode(detect_encoding(content), "replace").replace("\r\n", "\n").replace("\r", "\n")


def _read_mapping(path: str, parse: Callable[[str], Any]) -> dict[str, Any]:
    try:
        mapping = parse(read_text(path))
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a settings file.") from None
    if not mapping or not isinstance(mapping, dict):
        raise UsageError(f"{path} holds no settings: it should map their names to values.")
    return {str(key): value for key, value in mapping.items()}
