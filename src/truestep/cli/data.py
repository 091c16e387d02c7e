"""`truestep data`: shows what training would see."""

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

from truestep.cli.flags import FlagParser
from truestep.cli.output import labelled, print_json, stdout_reserved
from truestep.config.fields import Natural, Settings, setting
from truestep.config.job import DataSettings, HubSettings, TokenizerSettings
from truestep.config.resolve import task_flags
from truestep.errors import UsageError
from truestep.jobs.summary import summarize_rows, summarize_tokens
from truestep.loop.record.display import Display
from truestep.tasks.registry import Candidates, settings_groups

SHOWN_LABELS = 20
_NEED_TOKENS = (
    "max_seq_length", "max_pixels", "mix_weights", "validation_split_percentage", "tokenizer_name", "chat_template",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class HoldOutSettings(Settings):
    """Holding out."""

    seed: Natural = setting(42, "Chooses the examples of --validation_split_percentage, as in training.")


def build_parser() -> FlagParser:
    groups: list[type[Settings]] = [DataSettings, *settings_groups(), TokenizerSettings, HoldOutSettings, HubSettings]
    parser = FlagParser("data", "Show what training would see of the data.", groups, usage="FILE [flags]")
    parser.add_argument("file", nargs="*", help="Files, folders or globs: the same as --train_file.")
    return parser


def run(argv: list[str]) -> int:
    stated, options = build_parser().parse(argv)
    if options.file:
        stated.state("train_file", options.file, "the FILE argument")
    settings, model = stated.build(DataSettings), stated.build(TokenizerSettings)
    if not (settings.train_file or settings.names_datasets):
        raise UsageError("There is no data to show. Give a file, --dataset_name or --task_name.")
    for name in _NEED_TOKENS:
        if stated[name] and not model.model_name_or_path:
            stated.notices.append(f"--{name} is ignored: it needs --model_name_or_path, to make tokens.")
    stated.build(HubSettings).export()

    with stdout_reserved(options.json):
        summary = _summarize(Candidates(settings, task_flags(stated)), model, stated["seed"], Display(sys.stderr))
    summary["notices"] += stated.notices
    if options.json:
        print_json(summary)
    else:
        encoding = sys.stdout.encoding or "utf-8"
        for line in _lines(summary):
            print(_printable(line).encode(encoding, "backslashreplace").decode(encoding))
    if errors := summary.get("errors"):
        raise UsageError("\n".join(errors))
    return 0


def _summarize(candidates: Candidates, model: TokenizerSettings, seed: int, display: Display) -> dict[str, Any]:
    if model.model_name_or_path is None:
        with display.stages("data") as progress:
            return summarize_rows(candidates, progress)

    from truestep.jobs.data import split_builder
    from truestep.models.starting_point import starting_point

    start = starting_point(model)
    with display.stages("data") as progress:
        return summarize_tokens(split_builder(candidates, start, progress), seed)


def _printable(text: str) -> str:
    """Spells out control characters, so that the data cannot steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    yield from _split_lines(summary)
    for split in (*summary.get("other_files", ()), *filter(None, [summary.get("validation"), summary.get("test")])):
        yield from ("", *_split_lines(split))
    if "first_row" in summary:
        yield from ("", "First row")
        yield from (f"  {column}: {value}" for column, value in summary["first_row"].items())
    if example := summary.get("example"):
        yield from ("", "Example" if example["label"] is not None else "Example, with the labelled tokens in [[ ]]")
        text = "".join(f"[[{part['text']}]]" if part["labelled"] else part["text"] for part in example["segments"])
        yield from (f"  {line}" for line in text.split("\n"))
        if example["label"] is not None:
            yield f"  label: {example['label']}"
    if summary["notices"]:
        yield ""
        yield from map(labelled, summary["notices"])


def _split_lines(split: dict[str, Any]) -> Iterator[str]:
    facts = {"format": split["format"], "rows": f"{split['rows']:,}", "columns": ", ".join(split["columns"])}
    if "task" in split:
        facts["task"] = "regression" if split.get("regression") else split["task"] or "unclear"
        facts["task"] += ", multi-label" * split.get("multi_label", False)
    if counts := split["label_counts"]:
        shown = [f"{name} ({count:,})" for name, count in list(counts.items())[:SHOWN_LABELS]]
        more = [f"and {len(counts) - SHOWN_LABELS:,} more"] if len(counts) > SHOWN_LABELS else []
        facts["labels"] = ", ".join(shown + more)
    if "examples" in split:
        labelled = "" if split["labelled_tokens"] is None else f", of which {split['labelled_tokens']:,} are labelled"
        facts["examples"] = f"{split['examples']:,}"
        facts["tokens"] = f"{split['tokens']:,}{labelled}"
        facts["lengths"] = ", ".join(f"{name} {length:,}" for name, length in split["lengths"].items())
        facts["truncated"] = f"{split['truncated']:,}"
    if images := split.get("images"):
        facts["images"] = (
            f"{images['shown']:,}, of which {images['distinct']:,} are distinct, in {images['tokens']:,} tokens"
        )
    if any((shares := split.get("shared_prefixes", {})).values()):
        saved = ", ".join(f"{share:.0%} at a batch of {size}" for size, share in shares.items())
        facts["shared"] = f"tokens that common prefixes spare: {saved}"
    for name in ("held_out", "also_in_training"):
        facts |= {name.replace("_", " "): f"{split[name]:,}"} if name in split else {}
    yield split["name"]
    yield from (f"  {name:<10} {value}" for name, value in facts.items())
