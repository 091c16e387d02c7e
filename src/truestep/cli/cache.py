"""`truestep cache`: shows or clears what is kept between runs."""

import argparse
import dataclasses
import time
from typing import Any, Literal

from rich.filesize import decimal

from truestep.cli.flags import FlagParser
from truestep.cli.output import print_json, print_table
from truestep.config.cache import cache_root
from truestep.config.fields import NonNegative, Settings, setting
from truestep.errors import TruestepError

_KINDS = {"data": "tokenized data", "compile": "compiled code", "kernels": "built kernels"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheSettings(Settings):
    """Which entries."""

    kind: tuple[Literal["data", "compile", "kernels"], ...] = setting((), "Only these kinds.")
    older_than_days: NonNegative = setting(0, "Only what has not been used for so many days.")


def build_parser() -> FlagParser:
    description = "Show or clear the tokenized data, compiled code and built kernels that are kept between runs."
    parser = FlagParser("cache", description, [CacheSettings], usage="[show|clear] [flags]")
    meaning = "show (the default), or clear: remove what no run is using."
    parser.add_argument("action", nargs="?", default=argparse.SUPPRESS, help=meaning)
    return parser


def run(argv: list[str]) -> int:
    parser = build_parser()
    stated, options = parser.parse(argv)
    settings, action = stated.build(CacheSettings), getattr(options, "action", "show")
    if action not in ("show", "clear"):
        parser.error(f"the action cannot be {action!r}. Choose show or clear")
    from truestep.tools.cache import cache_entries

    root, clears, failures = cache_root(), action == "clear", []
    cutoff = time.time() - settings.older_than_days * 86400 if settings.older_than_days else float("inf")
    names = ("entries", "bytes", "in_use", *(("removed", "removed_bytes") if clears else ()))
    kinds = {kind: dict.fromkeys(names, 0) for kind in settings.kind or _KINDS}
    try:
        entries = [entry for entry in cache_entries(root) if entry.kind in kinds and entry.last_used < cutoff]
    except OSError as error:
        raise TruestepError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None
    for entry in entries:
        totals = kinds[entry.kind]
        totals["entries"] += 1
        totals["bytes"] += entry.size
        try:
            if clears and entry.remove():
                totals["removed"] += 1
                totals["removed_bytes"] += entry.size
            else:
                totals["in_use"] += clears or entry.in_use
        except OSError as error:
            failures.append(f"{entry.paths[0]} ({error.strerror})")
    summary = {"folder": str(root), "kinds": kinds}
    print_json(summary) if options.json else _show(summary, clears)
    if failures:
        more = f" and {len(failures) - 1:,} more" if failures[1:] else ""
        raise TruestepError(f"Could not remove {failures[0]}{more}. Check the permissions, or delete by hand.")
    return 0


def _show(summary: dict[str, Any], cleared: bool) -> None:
    count, size = ("removed", "removed_bytes") if cleared else ("entries", "bytes")
    print(summary["folder"])
    rows = [
        [f"{kind} ({_KINDS[kind]})", f"{totals[count]:,}", decimal(totals[size]), f"{totals['in_use']:,}"]
        for kind, totals in summary["kinds"].items()
    ]
    print_table([["kind", count, "size", "in use, so kept" if cleared else "in use"], *rows])
