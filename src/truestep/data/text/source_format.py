"""What an encoder-decoder reads of a row: one definition for training and for generation."""

import dataclasses
from typing import Any, Self

from truestep.data.columns import Schema, as_list
from truestep.data.readers.table import Row, Tally, excerpt, listing
from truestep.data.text.records import read_prompt, read_texts

_KEY = "truestep_source"  # in the tokenizer's config, so that it goes wherever the model does


def read_text_list(row: Row, column: str, language: str | None, *, parses: bool) -> list[str]:
    """A cell's texts: one, a list's, or one language's of a translation. With `parses`, a text may spell a list."""
    value = row.values.get(column)
    if isinstance(value, dict) and language is not None:
        name = language.partition("=")[0]
        # A tokenizer's code, such as de_DE or deu_Latn, starts with the key that data sets use.
        keys = [name] if name in value else [key for key in value if "_" in name and name.startswith(key)]
        if len(keys) != 1:
            raise row.error(f"{excerpt(column)} has no language {name!r}, only {listing(value)}. Name one of them.")
        value = value[keys[0]]
    items = as_list(value) if parses or not isinstance(value, str) else None
    if items is None or (isinstance(value, str) and not all(isinstance(item, str) for item in items)):
        items = [value]
    cells = [{column: item} for item in items] if column in row.values else [row.values]
    return [read_texts(dataclasses.replace(row, values=cell), (column,))[0] for cell in cells]


@dataclasses.dataclass(frozen=True)
class SourceFormat:
    prefix: str = ""
    language: str | None = None
    max_length: int | None = None
    columns: tuple[str, ...] = ()  # that training read the source from
    roles: tuple[str, ...] | None = None  # of the further columns that it read, such as "context". None allows all

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        return cls(**tokenizer.init_kwargs.get(_KEY, {}))

    def remember(self, tokenizer: Any) -> None:
        tokenizer.init_kwargs[_KEY] = dataclasses.asdict(self)

    def read(self, row: Row, schema: Schema, tally: Tally) -> str:
        """The row's source text, without the prefix."""
        if "history" in schema.extras and row.values.get(schema.extras["history"]) not in (None, "", [], "[]"):
            raise row.error("an encoder-decoder reads no history. Put it into the source, or remove it.")
        parts = [read_text_list(row, column, self.language, parses=True) for column in schema.inputs]
        if any(len(sentences) > 1 for sentences in parts):
            tally.add("with a list of sentences, which are joined by spaces", row)
        text = "\n\n".join(map(" ".join, parts))
        extras = {role: column for role, column in schema.extras.items() if self.roles is None or role in self.roles}
        joined = dataclasses.replace(row, values=row.values | {schema.inputs[0]: text})
        return str(read_prompt(joined, dataclasses.replace(schema, extras=extras)))
