"""What a chat template writes around an answer, as trying it shows."""

import os
from typing import Any

from truestep.data.text.messages import Message
from truestep.data.text.template import ANSWER, CALL, QUESTION, RESULT, TOOLS, ChatTemplate, TemplateRefusal
from truestep.data.text.tokens import end_token

MARK = "\ue000answer\ue001"  # private-use characters, which no template treats specially
MARKED: Message = {"role": "assistant", "content": MARK}


def shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071


class AnswerFrame:
    def __init__(self, tokenizer: Any, template: ChatTemplate) -> None:
        self.end = end_token(tokenizer)
        self._added = [token for token in (*tokenizer.get_added_vocab(), self.end) if token.strip()]
        before, found, after = template.render([QUESTION, MARKED]).partition(MARK)
        if not found:
            raise TemplateRefusal("the tokenizer's chat template leaves out the answers. Use another template.")

        # What the model has to write before an answer, such as a space, and after it, to end its turn.
        prompt, unprompted = template.render([QUESTION], prompt=True), template.render([QUESTION])
        lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
        self.lead = lead if lead.isspace() or prompt != unprompted else ""
        self._cue = prompt.rpartition(QUESTION["content"])[2].strip().rpartition("\n")[2]  # such as "Assistant:"
        self._markers = [token for token in self._added if token in prompt and token != tokenizer.bos_token]
        self.closer = self._through_token(after) or after.rstrip()
        # At most so much of what precedes a plain answer gives way to reasoning, such as an empty <think> block.
        self.loose = len(before) - len(shared_start(before, unprompted))

        # Some end a turn with two tokens, of which the second stops generation.
        between = template.attempt([QUESTION, MARKED, QUESTION, ANSWER]).partition(MARK)[2]
        second = self._next_token(rest := after.removeprefix(self.closer))
        is_last = second.strip() in (self.end, rest.strip()) and not self.closer.endswith(self.end)
        self.second_closer = second if is_last and between.startswith(self.closer + second) else ""

        # Some end an earlier turn with another token than the last turn, and GLM's with the next role's alone.
        self.before_question = self._next_token(between) if not between.startswith(self.closer or MARK) else ""
        reasoned = template.attempt([QUESTION, MARKED | {"reasoning_content": "Hmm", "thinking": "Hmm"}])
        if self.before_question.strip() in reasoned.partition("Hmm")[2].partition(MARK)[0]:
            self.before_question = ""  # it ends the reasoning too, so generation cannot stop there
        self.before_result = ""
        if self.before_question and not self.closer:
            self.before_result = self._next_token(template.attempt([QUESTION, MARKED, RESULT]).partition(MARK)[2])

        # Gemma 4 writes a result inside the turn that called for it, and then that turn's words.
        called = template.attempt([QUESTION, CALL | MARKED, RESULT, ANSWER], TOOLS)
        joint, found, _ = called.partition(RESULT["content"])[2].partition(MARK)
        self.after_inner_result = joint if found else None

    def is_spelt_in(self, prompt: str) -> bool:
        """Whether a prompt already has what the template would write around it."""
        is_cued = not self._cue.isalnum() and bool(self._cue) and prompt.rstrip().endswith(self._cue)
        return is_cued or any(marker in prompt for marker in self._markers)

    def _through_token(self, text: str) -> str:
        return text[: min((text.index(token) + len(token) for token in self._added if token in text), default=0)]

    def _next_token(self, text: str) -> str:
        """The added token that `text` starts with, if any, with the white space before it."""
        found = self._through_token(text)
        return found if found.strip() in self._added else ""

    def last_token(self, text: str) -> str:
        return max((token for token in self._added if text.endswith(token)), key=len, default="")

    def closed(self, text: str, end: int) -> int:
        """Moves an answer's `end` past the token that stops generation, if that token follows it."""
        following = [self.before_question, self.before_result]
        if self.closer and text.endswith((self.closer, self.end), 0, end):
            following = [self.second_closer]
        return end + max((len(token) for token in following if text.startswith(token, end)), default=0)

    def ending(self, message: Message) -> str:
        """The token to append to a last answer, which a template without a closing token leaves open."""
        return (self.before_result if "tool_calls" in message else "") or self.before_question or self.end
