"""From the data settings to the examples that a job trains on, evaluates on and tests on."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from truestep.data.readers.sources import Source, Sources, find_sources
from truestep.data.readers.table import about, plural
from truestep.data.store.hold_out import held_out
from truestep.data.store.mixture import Part, join
from truestep.errors import UsageError
from truestep.jobs.images import with_images
from truestep.jobs.splits import Split, SplitTokenizer
from truestep.tasks.inputs import TaskData


@dataclass(frozen=True, kw_only=True)
class PreparedData(TaskData):
    splits: list[Split]  # one for each source: the training data's first, then the validation and the test data's
    test_splits: int
    held_out: list[int]  # how many of each training source's examples are held out
    notices: list[str]
    day: str | None  # the date that the chat template writes as today's, if it writes one

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """The template to save if the tokenizer's would not render what is trained. The longest is the most adapted."""
        return max(filter(None, (split.report["chat_template"] for split in self.splits)), key=len, default=None)


class SplitBuilder(SplitTokenizer):
    def prepare(
        self, need_train: bool = True, seed: int = 42, in_memory: Mapping[str, Source] | None = None
    ) -> PreparedData:
        sources = find_sources(self.candidates.data, self.candidates.reading, need_train, in_memory)
        if self.image_format and (marked := with_images(self.candidates, sources)):
            return dataclasses.replace(self, images=self.image_format()).from_sources(marked, need_train, seed)
        data = self.from_sources(sources, need_train, seed)
        if self.candidates.data.max_pixels:
            raise UsageError("--max_pixels is for images, and no row has one. Drop it.")
        return data

    def from_sources(self, sources: Sources, need_train: bool, seed: int) -> PreparedData:
        settings, splits = self.candidates.data, list[Split]()

        def build_all(own: Sequence[Source], limit: int | None, training: bool = False) -> list[Split]:
            for source in own:
                others = own[1:] if training and not splits else ()
                splits.append(self.build(source, limit, training, splits[0] if splits else None, others))
            return splits[len(splits) - len(own) :]

        lead, own = self.candidates.lead(sources.train), sources.train
        train = build_all([*own[lead:], *own[:lead]], settings.max_train_samples, training=True)
        validation, test = build_all(sources.validation, settings.max_eval_samples), build_all(sources.test, None)
        first = splits[0]
        splits[: len(train)] = train = [*train[len(train) - lead :], *train[: len(train) - lead]]  # in the given order
        exchanges = [split for split in train if split is first or split.schema.kind != "documents"]
        notices = [notice for split in splits for notice in split.notices]
        kept, evaluated = _whole(train), _whole(validation)
        if (percentage := settings.validation_split_percentage) and validation:
            notices.append(
                f"--validation_split_percentage is ignored, as {validation[0].name} is there to evaluate on."
            )
        elif percentage:
            kept, evaluated = self._hold_out(train, percentage, seed, notices)
        held = [len(part.store) - len(part.rows) for part in kept]
        kept = [
            dataclasses.replace(p, passes=n)
            for p, n in zip(kept, settings.mix_weights or [1] * len(kept), strict=False)
        ]
        if settings.mix_weights and need_train:
            counts = (
                f"{part.per_epoch if part.passes else 0:,} of {s.name}" for part, s in zip(kept, train, strict=True)
            )
            notices.append(f"An epoch has {', '.join(counts)}.")
        for split in (*validation, *test) if train else ():
            if count := also_in(split, train):
                notices.append(about(split.name, overlap_note(count, len(split.store), "example")))
        task = self.candidates[first.report["task"]]
        names = functools.partial(_names, may_collide=task.has_former_defaults)
        return PreparedData(
            task=task,
            train=join(names(train), kept) if need_train else None,
            eval=join(names(validation or train if evaluated else []), evaluated),
            test=join(names(test), _whole(test)),
            max_length=first.report["max_length"],
            schema=first.schema,
            facts=first.report["facts"],
            end_tokens=list(
                dict.fromkeys(token for each in train or splits[:1] for token in each.report["end_tokens"])
            ),
            prompts_as_turns=not any(split.report["has_bare_prompts"] for split in exchanges),
            images=self.images,
            splits=splits,
            test_splits=len(test),
            held_out=held,
            notices=notices,
            day=self.written_day if any(split.report["end_tokens"] for split in splits) else None,  # only for chats
        )

    def _hold_out(
        self, splits: list[Split], percentage: float, seed: int, notices: list[str]
    ) -> tuple[list[Part], list[Part]]:
        stores = [split.store for split in splits]
        masks = held_out(stores, percentage / 100, seed)
        count, total = sum(int(mask.sum()) for mask in masks), sum(map(len, stores))
        if not count:
            raise UsageError(
                f"--validation_split_percentage {percentage:g} holds out none of {plural(total, 'example')}: they are "
                "too few, or all alike. Raise it, or give --validation_file."
            )
        notices.append(f"{count:,} of {plural(total, 'example')} are held out for evaluation.")
        held = [np.flatnonzero(mask) for mask in masks]
        if limit := self.candidates.data.max_eval_samples:  # not the first ones, as a file may be sorted by label
            held = [
                np.sort(rows[np.argsort(s.digests(seed + 1)[rows])[:limit]])
                for rows, s in zip(held, stores, strict=True)
            ]
        kept = [Part(store, np.flatnonzero(~mask)) for store, mask in zip(stores, masks, strict=True)]
        return kept, list(map(Part, stores, held))


def also_in(split: Split, train: Sequence[Split]) -> int:
    return int(np.isin(split.store.digests(), np.concatenate([each.store.digests() for each in train])).sum())


def overlap_note(count: int, total: int, unit: str) -> str:
    note = f"the training data also has {count:,} of its {plural(total, unit)}"
    return f"Warning: {note}, which flatters the scores." if count > total / 100 else f"{note}."


def _whole(splits: Sequence[Split]) -> list[Part]:
    return [Part.whole(split.store) for split in splits]


def _names(splits: Sequence[Split], may_collide: bool) -> list[str]:
    """Names the files for their metrics: each by its stem, and by its number too if stems are alike."""
    stems = [re.sub(r"\W+", "_", Path(split.name).name.partition(".")[0]).strip("_") or "file" for split in splits]
    names = [stem if stems.count(stem) == 1 else f"{stem}_{number}" for number, stem in enumerate(stems, 1)]
    is_clear = may_collide or len(set(names)) == len(names)  # a name that occurs twice would lose a file
    return names if is_clear else [f"{stem}_{number}" for number, stem in enumerate(stems, 1)]
