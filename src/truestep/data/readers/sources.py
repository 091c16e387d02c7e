"""Where the training and evaluation rows come from: files, or a data set of the datasets library."""

import contextlib
import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from truestep.config.job import DataSettings, Reading
from truestep.data.readers import held_apart
from truestep.data.readers.files import READER_SETTINGS, find_files, named_format, open_table
from truestep.data.readers.names import METADATA
from truestep.data.readers.table import Row, Table, Tally, fold, listing
from truestep.errors import UsageError

GLUE_DATASET = "nyu-mll/glue"
EVALUATION_SPLITS = ("validation", "validation_matched", "valid", "val", "dev", "eval", "test")


@dataclass(frozen=True)
class Source:
    name: str
    files: list[str]  # these hold its content
    identity: list[Any]  # what else decides its rows and notes
    open: Callable[[], Table]


def glue_config(name: str) -> str:
    return name.lower().replace("-", "")


class Sources(NamedTuple):
    train: list[Source]
    validation: list[Source]
    test: list[Source]


def find_sources(
    settings: DataSettings, reading: Reading, need_train: bool, in_memory: Mapping[str, Source] | None = None
) -> Sources:
    """Files take the place of a GLUE task's own. A name that `in_memory` has is no file's."""
    if settings.train_file and settings.dataset_name:
        raise UsageError("--train_file and --dataset_name both name the training data. Give one of them.")
    holds_out = settings.validation_split_percentage and not settings.validation_file
    need_train = need_train or bool(holds_out)

    def sources_of(name: str, use: str, held: Collection[Path] = ()) -> list[Source]:
        if in_memory and name in in_memory:
            return [in_memory[name]]
        source = _file_source(name, reading, use, held)
        if len(source.files) == 1 or reading.has_former_defaults or _share_a_column(source.files, reading):
            return [source]
        if use == "train" and settings.mix_weights:
            raise UsageError(f"{name} holds files of several kinds. Name them one by one, each with its --mix_weights.")
        return [_file_source(file, reading, use) for file in source.files]

    evaluation = [source for name in settings.validation_file or () for source in sources_of(name, "validation")]
    test = [source for name in settings.test_file or () for source in sources_of(name, "test")]
    held = {Path(file).resolve() for source in evaluation + test for file in source.files}
    trained = settings.train_file if need_train else ()
    train = [source for name in trained or () for source in sources_of(name, "train", held)]
    if not reading.has_former_defaults and not any(source.name in (in_memory or ()) for source in train):
        train = _without_held(train, held, reading, settings.mix_weights)
    from_hub = settings.names_datasets and not settings.train_file
    for flag in ("dataset_config_name", "dataset_train_split", "dataset_test_split"):
        if getattr(settings, flag) and not from_hub:
            raise UsageError(f"--{flag} needs --dataset_name. Give that, or drop it.")
    if from_hub and (need_train or not evaluation):
        if not evaluation + test and (unused := [s for s in READER_SETTINGS if getattr(settings, s) is not None]):
            raise UsageError(f"--{unused[0]} applies to files, not to a data set. Drop it, or give --train_file.")
        train, evaluated = _dataset_sources(settings, need_train, holds_out=bool(holds_out))
        evaluation = evaluation or evaluated
    if need_train and not train:
        raise UsageError("There is no training data. Give --train_file, --dataset_name or --task_name.")
    if not train + evaluation + test:
        raise UsageError("There is no evaluation data. Give --validation_file, or a data set with such a split.")
    if reading.has_former_defaults:
        return Sources(train, evaluation, test)
    limits = settings.max_train_samples, settings.max_eval_samples, None
    by_use = zip(Sources._fields, (train, evaluation, test), limits, strict=True)
    return Sources(*([_rows_for(use, each, limit) for each in own] for use, own, limit in by_use))


def _without_held(train: list[Source], held: set[Path], reading: Reading, weights: Sequence[float]) -> list[Source]:
    """Leaves out the files that are evaluated on, as a shell's glob lists them too. If all are, that is meant."""

    def is_held(source: Source) -> bool:
        if not held.issuperset(Path(file).resolve() for file in source.files):
            return False
        # A file with a `split` column, or with a sheet for each part, gives each use other rows.
        tables = (_rows_for(use, _file_source(source.name, reading, use), None).open() for use in ("train", "test"))
        return len({repr(next(iter(table), None)) for table in tables}) == 1

    kept = [source for source in train if len(train) == 1 or not is_held(source)]
    if len(kept) in (0, len(train)):
        return train
    left_out = listing([source.name for source in train if source not in kept])
    if weights:
        if not any(weight for source, weight in zip(train, weights, strict=True) if source not in kept):
            return train
        raise UsageError(f"--train_file has {left_out}, which is evaluated on. Drop it there, with its --mix_weights.")

    def with_note() -> Table:
        table = kept[0].open()
        table.notes.append(f"{left_out} beside it is evaluated on, and so left out of training.")
        return table

    return [Source(kept[0].name, kept[0].files, [*kept[0].identity, left_out], with_note), *kept[1:]]


def _share_a_column(files: list[str], reading: Reading) -> bool:
    """Files that do not are no parts of one table, such as Alpaca's rows beside conversations."""
    columns = [set(map(fold, open_table(file, reading).columns)) - {*METADATA, "system", "tools"} for file in files]
    return not all(columns) or bool(set.intersection(*columns))


def _file_source(name: str, reading: Reading, use: str, held: Collection[Path] = ()) -> Source:
    """`held` are the files that other flags name for evaluation."""
    found, passed_over = find_files(name)
    files = found
    if not reading.has_former_defaults:
        files = held_apart.files_for(use, name, found, are_documents=named_format(found[0]) == "text")
        files = [file for file in files if Path(file).resolve() not in held] or files
        reading = dataclasses.replace(reading, use=use)
    identity = [named_format(name)] if files == [name] else [Path(file).name for file in found + passed_over]
    return Source(name, files, identity, functools.partial(open_table, name, reading, files))


def _rows_for(use: str, source: Source, limit: int | None) -> Source:
    def table() -> Table:
        whole = source.open()
        # Any row of JSON may bring a new key, which is a column once it is read. A bad row is the survey's to report.
        if not {"json", "jsonl"}.isdisjoint([whole.format, *map(named_format, source.files)]):
            with contextlib.suppress(UsageError):
                deque(itertools.islice(whole.read(Tally()), limit), maxlen=0)
        return held_apart.rows_for(use, whole)

    return Source(source.name, source.files, [*source.identity, use], table)


def _dataset_sources(settings: DataSettings, need_train: bool, *, holds_out: bool) -> tuple[list[Source], list[Source]]:
    """The training and the evaluation data of --dataset_name, or of each of --datasets."""
    path, config = settings.dataset_name or GLUE_DATASET, settings.dataset_config_name
    if path in ("glue", GLUE_DATASET):
        path, config = GLUE_DATASET, config or (settings.task_name and glue_config(settings.task_name))
    parts: Sequence[Mapping[str, Any]] = settings.datasets or [{"path": path, "name": config}]
    train, evaluation = [], []
    for part in parts:
        name, splits = _load_splits(part)
        trained, evaluated = part.get("split") or settings.dataset_train_split or "train", settings.dataset_test_split
        for split in filter(None, [need_train and trained, evaluated]):
            if split not in splits:
                raise UsageError(f"{name} has no split {split!r}, only {listing(splits)}. Name one, or give files.")
        train += [(name, trained, splits[trained])] if need_train else []
        usable = [s for s in EVALUATION_SPLITS if s in splits and s != trained and not (holds_out and s == "test")]
        if not (holds_out and settings.datasets):
            evaluation += [_split_source(name, s, splits[s]) for s in ([evaluated] if evaluated else usable[:1])]
    if any(shares := [part.get("fraction", 0) for part in parts]) and need_train:
        if not all(shares):
            raise UsageError("Some of --datasets have a fraction. Give it for all of them, or for none.")
        unit = min(len(rows) / share for (*_, rows), share in zip(train, shares, strict=True))
        train = [
            (name, split, rows.select(range(round(unit * share))))
            for (name, split, rows), share in zip(train, shares, strict=True)
        ]
    return list(itertools.starmap(_split_source, train)), evaluation


def _load_splits(part: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    import datasets

    name, config = part["path"], part.get("name")
    try:
        if any(Path(name, saved).is_file() for saved in ("dataset_dict.json", "state.json")):
            loaded = datasets.load_from_disk(name)
        else:
            places = {key: part[key] for key in ("data_dir", "data_files") if part.get(key)}
            loaded = datasets.load_dataset(name, config, **places)
        loaded = loaded.select_columns(part["columns"]) if part.get("columns") else loaded
    except Exception as error:  # the library passes on its network client's and its parsers' own types
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(
            f"The data set {name!r} cannot be loaded: {cause}\n"
            "Check its name, --dataset_config_name and the network, or give --train_file and --validation_file."
        ) from None
    return f"{name}/{config}" if config else name, dict(loaded) if isinstance(loaded, dict) else {"train": loaded}


def class_names_of(dataset: Any) -> dict[str, list[str]]:
    kinds = {column: getattr(kind, "feature", kind) for column, kind in dataset.features.items()}  # a list's items
    return {column: list(kind.names) for column, kind in kinds.items() if hasattr(kind, "names")}


def undecoded(dataset: Any) -> Any:
    """Its rows as plain values. Decoding an image or a sound is slow, and needs a library."""
    dataset = dataset.with_format(None)
    for column, kind in dataset.features.items():
        if (plain := _undecoded(kind)) != kind:
            dataset = dataset.cast_column(column, plain)
    return dataset


def _undecoded(kind: Any) -> Any:
    if isinstance(kind, dict):
        return {name: _undecoded(own) for name, own in kind.items()}
    if hasattr(kind, "feature"):  # a list
        return dataclasses.replace(kind, feature=_undecoded(kind.feature))
    decodes = getattr(kind, "decode", False) and hasattr(kind, "embed_storage")
    return dataclasses.replace(kind, decode=False) if decodes else kind


def _split_source(dataset_name: str, split: str, dataset: Any) -> Source:
    name, classes = f"{dataset_name} ({split})", class_names_of(dataset)

    def read(tally: Tally) -> Iterator[Row]:
        for number, values in enumerate(undecoded(dataset), 1):
            yield Row(values, name, number, "row")

    def table() -> Table:
        notes = ["used for evaluation, as there is no validation split."] if split == "test" else []
        if dataset.info.builder_name == "csv":
            notes.append("the datasets library reads a cell such as NA as missing. --train_file keeps it as text.")
        return Table(name, "dataset", list(dataset.column_names), read, notes, classes)

    files, content = [file["filename"] for file in dataset.cache_files], xxhash.xxh3_128()
    for batch in () if files else undecoded(dataset).iter(1000):  # a data set that is held in memory has no files
        content.update(ascii(batch).encode())
    return Source(name, files, [split, len(dataset), dataset.column_names, classes, content.hexdigest()], table)
