"""The test rows as questions, and each model's greedy answers to them."""

import itertools
from typing import Any, TextIO

from truestep.data.columns import Schema, find_column, named
from truestep.data.readers import names
from truestep.data.readers.table import Row, Table, Tally
from truestep.data.text.chat import ChatFormat
from truestep.data.text.image_rows import table_with_marks
from truestep.data.text.messages import IMAGE_MARK, Conversation, Message, read_conversation
from truestep.data.text.records import read_cell, read_prompt, with_prompt_as_turns
from truestep.inference.completer import Completer
from truestep.inference.generate import kind_for
from truestep.inference.job import open_job
from truestep.inference.settings import EngineSettings, SamplingSettings
from truestep.inference.text import TextFormat, prefers_turns
from truestep.tasks.answer_scores import ANSWER_COLUMNS, Answer, Question, is_marked_bad, prompt_as_trained
from truestep.tasks.base import Task
from truestep.tasks.rollouts.rollout import text_of
from truestep.tasks.rollouts.tools import writes_json_calls
from truestep.tools.compare.settings import AnswerSettings, RowSettings


class Asking:
    """Asks every model as the `trained` tokenizer's was trained, so that a base gets the same prompts as its run."""

    def __init__(
        self, table: Table, rows: RowSettings, trained: Any, config: Any, max_pixels: int | None, *, has_images: bool
    ) -> None:
        self._table, self._rows, self._trained = table, rows, trained
        self.has_images, self._max_pixels = has_images, max_pixels
        marked, text = table_with_marks(table) if has_images else table, TextFormat(trained, config, 1)
        self._schema = text.schema(marked, rows.prompt_column)
        usual = (*ANSWER_COLUMNS, *(target for _, target in names.SOURCE_PAIRS if text.source))
        column = find_column(table, stated, "completion_column") if (stated := rows.completion_column) else None
        column = column or (None if rows.prompt_column == named(table, usual) else named(table, usual))
        own = itertools.islice(marked, rows.max_eval_samples)
        self.questions = [_question(row, self._schema, column, text) for row in own]
        self.has_answers = any(question.expected for question in self.questions)
        self._answer_column, self.max_new_tokens = column, 256
        self.reads_calls = True  # every model that has answered writes its tool calls as JSON

    def drop_bad_answers(self, task: Task | None) -> int:
        """Returns how many rows mark their own answer as one to avoid."""
        marks = ({k: v for k, v in each.columns.items() if k != self._answer_column} for each in self.questions)
        bad = [row for row, columns in enumerate(marks) if is_marked_bad(columns, task)]
        for row in bad:
            prompt, tools, _, columns, _ = self.questions[row]
            self.questions[row] = Question(prompt, tools, None, columns)
        return len(bad)

    def too_long(self) -> list[int]:
        """The rows whose own answers would be cut off too."""
        texts = (text_of([each.expected]) if each.expected else "" for each in self.questions)
        return [row for row, text in enumerate(texts) if len(self._trained.tokenize(text)) >= self.max_new_tokens]

    def answers(self, name: str, settings: AnswerSettings, stream: TextIO) -> list[Answer]:
        engine = EngineSettings(model_name_or_path=name, trust_remote_code=self._rows.trust_remote_code)
        with open_job(engine, kind_for, stream, "Lower --batch_size.") as job:
            tokenizer, tally = job.source.tokenizer(), self._table.new_tally()
            prompt_as_trained(tokenizer, self._trained, (model := job.load_model()).core.generation_config)
            images = job.source.image_format(tokenizer, self._max_pixels) if self.has_images else None
            chat = prefers_turns(tokenizer)
            if any(each.tools or "tool_calls" in (each.expected or {}) for each in self.questions):
                self.reads_calls &= writes_json_calls(ChatFormat(tokenizer))
            text = TextFormat(tokenizer, job.source.config, self.max_new_tokens, chat=chat, images=images)
            rows = itertools.islice(self._table, len(self.questions))
            requests = [text.request(index, row, self._schema, tally) for index, row in enumerate(rows)]
            capacity = max(request.length + request.limit for request in requests)
            sampling = SamplingSettings(max_new_tokens=self.max_new_tokens)
            with model.decoding() as generator, job.display.progress("answers", 0, len(requests)):
                completer = Completer(job, generator, text, sampling, capacity, len(requests), settings.batch_size)
                for finished in completer.steps(requests):
                    job.written += len(finished)
                    job.display.advance(job.written, len(requests))
            return [Answer(completer.completion(x)[0], not completer.is_cut(x), x.prompt, x.tokens) for x in requests]


def _question(row: Row, schema: Schema, column: str | None, text: TextFormat) -> Question:
    cell = read_cell(row, column) if column else None
    expected = _expected(row, cell)
    others = [each for each in cell[1:] if isinstance(each, str)] if isinstance(cell, list) else []
    if text.source:
        return Question(text.source.read(row, schema, Tally()), None, expected, row.values, others)
    if not isinstance(prompt := read_prompt(with_prompt_as_turns(row, schema), schema), Conversation):
        return Question(IMAGE_MARK.sub("<image>", prompt), None, expected, row.values, others)
    turns = [turn | {"content": IMAGE_MARK.sub("<image>", turn["content"])} for turn in prompt.messages]
    if turns[-1]["role"] == "assistant":
        expected = turns.pop()
    return Question(turns, prompt.tools, expected, row.values, others)


def _expected(row: Row, value: Any) -> Message | None:
    if isinstance(value, list) and value:
        value = value[-1] if isinstance(value[-1], dict) else value[0]  # the last of some turns, or the first reference
    if isinstance(value, dict):
        return read_conversation(row, [value]).messages[0]
    return None if value in (None, "", []) else {"role": "assistant", "content": str(value)}
