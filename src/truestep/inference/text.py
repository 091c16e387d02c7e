"""From rows to prompts' tokens, and from new tokens back to text."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from truestep.data.columns import Schema, all_named, choose_prompt, choose_text_columns, named
from truestep.data.example import IGNORED, StoredImage
from truestep.data.images.format import ImageFormat
from truestep.data.readers import names
from truestep.data.readers.table import Row, Table, Tally, fold, listing
from truestep.data.store.mixture import Examples
from truestep.data.text.encode import check_vocabulary, encode_texts
from truestep.data.text.image_encoder import expanded, for_template, images_of
from truestep.data.text.image_rows import numbered, table_with_marks, with_marks
from truestep.data.text.long_texts import clip_texts
from truestep.data.text.messages import Conversation
from truestep.data.text.prompts import SEPARATOR, PromptFormat
from truestep.data.text.records import prompt_turns, read_unanswered
from truestep.data.text.source_format import SourceFormat
from truestep.data.text.template import TemplateRefusal
from truestep.errors import UsageError
from truestep.inference.decoding.sampling import Request, token_set
from truestep.models.loading import vocabulary_size
from truestep.models.positions import position_limit, resolve_max_length

# In the tokenizer's config, so that it goes wherever the model does.
_SEARCHED = 10_000  # examples, for one that has a prompt
_AS_TURNS = "truestep_prompts_as_turns"
_CONTEXT_TOKENS = 8


def remember_template_use(tokenizer: Any, prompts_as_turns: bool) -> None:
    """Notes whether training puts prompts through the chat template, so that inference can do the same."""
    tokenizer.init_kwargs.pop(_AS_TURNS, None)
    tokenizer.init_kwargs |= {_AS_TURNS: True} if prompts_as_turns else {}


def takes_prompts_as_turns(tokenizer: Any) -> bool:
    return _AS_TURNS in tokenizer.init_kwargs


def prefers_turns(tokenizer: Any) -> bool:
    """Whether the model has a chat template, and truestep has not trained it on prompts without that."""
    return takes_prompts_as_turns(tokenizer) or bool(tokenizer.chat_template and SEPARATOR not in tokenizer.init_kwargs)


def scores_turns(tokenizer: Any, *, is_own: bool) -> bool:
    """A reward model from elsewhere that has a chat template has been trained through it."""
    return takes_prompts_as_turns(tokenizer) or bool(tokenizer.chat_template and not is_own)


def remember_separator(tokenizer: Any, examples: Examples) -> None:
    """Notes whether a newline comes between prompt and answer in training, so that generation can do the same."""
    for example in itertools.islice(examples, _SEARCHED):
        if example.labels is not None and len(answer := np.flatnonzero(example.labels != IGNORED)) and answer[0]:
            prompt = tokenizer.decode([token for token in example.input_ids[: answer[0]].tolist() if token >= 0])
            tokenizer.init_kwargs[SEPARATOR] = "\n" if prompt.endswith("\n") else ""
            return


def prompt_schema(table: Table, column: str | None = None) -> Schema:
    if schema := choose_prompt(table, column):
        return schema
    try:
        (column,) = choose_text_columns(table, ())
    except ValueError:
        raise UsageError(
            f"{table.name}: which of {listing(table.columns)} is the prompt? "
            "Name it prompt or messages, or give --prompt_column."
        ) from None
    return Schema("completions", (column,))


@contextlib.contextmanager
def row_named(name: str) -> Iterator[Row]:
    """Yields a row for a prompt that comes from no file, so that its errors name no line."""
    row = Row({}, name, 1)
    try:
        yield row
    except UsageError as error:
        raise UsageError(str(error).replace(row.where, name, 1)) from None


class TextFormat:
    def __init__(
        self,
        tokenizer: Any,
        config: Any,
        max_new_tokens: int,
        *,
        chat: bool | None = None,
        system: str | None = None,
        stop: Sequence[str] = (),
        continues: bool = True,
        images: ImageFormat | None = None,
    ) -> None:
        """`continues` says that a completion is read as the rest of its prompt, and not as a text of its own."""
        self._system, self._continues = system, continues
        self._tokenizer, self.images = tokenizer, images
        chat = prefers_turns(tokenizer) if chat is None and images else chat
        self._format = PromptFormat(tokenizer, takes_prompts_as_turns(tokenizer) if chat is None else chat)
        self._format.always_starts = bool(images)
        self._max_new_tokens, self._chat, self._positions = max_new_tokens, chat, position_limit(config)
        self._vocab_size = vocabulary_size(config)
        self._separator = tokenizer.init_kwargs.get(SEPARATOR, "")
        self._special = {token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._ends = {self._special[text] for text in stop if text in self._special}
        self.stop_texts = [text for text in stop if text not in self._special]
        self.source = SourceFormat.of(tokenizer) if config.is_encoder_decoder else None
        if self.source:
            self._continues = False
            self._longest = self.source.max_length or resolve_max_length(None, config, tokenizer)

    def schema(self, table: Table, column: str | None = None) -> Schema:
        """An encoder-decoder reads the columns that it was trained on, if the table has them."""
        table = table_with_marks(table) if self.images else table
        if self.source is None or column is not None:
            return prompt_schema(table, column)
        trained, usual = tuple(all_named(table, map(fold, self.source.columns))), choose_prompt(table, converses=False)
        if trained and len(trained) == len(self.source.columns):
            return usual if usual and usual.inputs == trained else Schema("completions", trained)
        source = named(table, (source for source, _ in names.SOURCE_PAIRS))
        return usual or (Schema("completions", (source,)) if source else prompt_schema(table))

    def request(self, index: int, row: Row, schema: Schema, tally: Tally) -> Request:
        if self.source:
            return self._source_request(index, row, self.source.read(row, schema, tally), self.source.prefix, tally)
        given, row = row, with_marks(row) if self.images else row
        prompt, _ = read_unanswered(row, schema, tally)
        if isinstance(prompt, str) and (turns := self._format.as_turns(prompt_turns(row, schema))):
            prompt = Conversation(turns)
        elif isinstance(prompt, str) and (self._chat or self._system is not None):
            prompt = Conversation([{"role": "user", "content": prompt}])
        if isinstance(prompt, Conversation) and self._system is not None:
            if prompt.messages[0]["role"] == "system":
                tally.add("with a system message of its own, which is used in place of --system", row)
            else:
                messages = [{"role": "system", "content": self._system}, *prompt.messages]
                prompt = Conversation(messages, prompt.tools, tuple(turn + 1 for turn in prompt.taught))
        ids, images = self.encode(prompt, row, tally)
        return Request(index, ids, self.limit(ids, row, tally), given, images=images)

    def _source_request(self, index: int, row: Row, text: str, prefix: str, tally: Tally) -> Request:
        if not text.strip():
            raise row.error("the prompt is empty. Fill it in, or remove it.")
        clipped = clip_texts(self._tokenizer, (prefix + text,), self._longest)
        ((ids, _, length),) = encode_texts(self._tokenizer, [clipped], self._longest)
        if length > len(ids):
            tally.add(f"truncated to {len(ids):,} tokens", row)
        check_vocabulary(row, max(ids), self._vocab_size)
        return Request(index, ids, self.limit(ids[:1], row, tally), row)  # the decoder starts from one token

    def encode(self, prompt: str | Conversation, row: Row, tally: Tally) -> tuple[list[int], list[StoredImage]]:
        """The prompt's tokens, and its images."""
        images = []
        if self.images:
            images = images_of(prompt := numbered(prompt, row), row, self.images)
            prompt = for_template(prompt, self.images)
        try:
            text = self._format.prompt_text(prompt, self._separator)
        except TemplateRefusal as refusal:
            raise row.error(str(refusal)) from None
        text = expanded(text, images, row, self.images) if self.images else text
        ids = next(self._format.encode([text], [isinstance(prompt, str)]))[0]
        if isinstance(prompt, Conversation):
            self._note_conversation(row, tally)
        if not ids:
            raise row.error("the prompt gives no token. Fill it in, or remove it.")
        check_vocabulary(row, max(ids), self._vocab_size)
        return ids, images

    def limit(self, ids: list[int], row: Row, tally: Tally) -> int:
        """How many new tokens may follow."""
        room = self._positions - len(ids) if self._positions else self._max_new_tokens
        if room < 1:
            raise row.error(
                f"the prompt has {len(ids):,} tokens, which leaves none of the model's {self._positions:,} positions "
                "for a completion. Shorten it."
            )
        if room < self._max_new_tokens:
            tally.add(f"with room for fewer than {self._max_new_tokens:,} new tokens in the model's positions", row)
        return min(room, self._max_new_tokens)

    def end_tokens(self, generation_config: Any) -> frozenset[int]:
        """The tokens that end a completion. Ask after the prompts are read, as a chat template adds its own."""
        return token_set(generation_config.eos_token_id) | token_set(self._tokenizer.eos_token_id) | self._ends

    def completion(self, request: Request, ends: frozenset[int]) -> tuple[str, bool]:
        """The text so far, and whether a stop text has ended it."""
        tokens = request.tokens[:-1] if request.tokens[-1] in ends else request.tokens
        # On their own, SentencePiece's tokens would lose their first space.
        context = request.prompt[-_CONTEXT_TOKENS:] if self._continues else []
        before, whole = self._decode(context), self._decode(context + tokens)
        text = whole[len(before) :] if whole.startswith(before) else self._decode(tokens)
        cuts = [at for stop in self.stop_texts if (at := text.find(stop)) >= 0]
        return text[: min(cuts, default=None)], bool(cuts)

    def settled(self, text: str) -> str:
        """The text without the end that later tokens may change: half a character, or a stop text's start."""
        text = text.rstrip("\ufffd")
        starts = (size for stop in self.stop_texts for size in range(1, len(stop)) if text.endswith(stop[:size]))
        return text[: len(text) - max(starts, default=0)]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _note_conversation(self, row: Row, tally: Tally) -> None:
        chat = self._format.chat
        if chat.template.plain:
            tally.add("in a plain chat template, as the tokenizer has none", row)
        self._ends.update(self._tokenizer.convert_tokens_to_ids(chat.end_tokens))
        if chat.end_text and chat.end_text not in self.stop_texts:
            self.stop_texts.append(chat.end_text)
