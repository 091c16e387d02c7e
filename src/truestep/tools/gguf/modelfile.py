"""Ollama's Modelfile. Ollama does not read Jinja, so the template is written again in Go's syntax, by trying it."""

import json
import re
from collections.abc import Sequence
from typing import Any

from truestep.data.text.template import ChatTemplate
from truestep.data.text.tokens import start_ids

_MARK = "\ue000"


def modelfile(file: str, tokenizer: Any, ends: Sequence[int], *, is_chat: bool) -> str:
    template = _go_template(tokenizer) if is_chat else "{{ .Prompt }}"
    stops = (f"PARAMETER stop {json.dumps(tokenizer.decode([end]), ensure_ascii=False)}\n" for end in ends)
    stated = f'TEMPLATE """{template}"""\n' if template else ""
    return f"FROM ./{file}\n{stated}{''.join(stops)}"


def _go_template(tokenizer: Any) -> str | None:
    """It writes a system turn, questions and answers. The text between them is taken from the Jinja template."""
    jinja = ChatTemplate(tokenizer)
    start = tokenizer.decode(start_ids(tokenizer))  # Ollama adds that itself

    def gaps(*roles: str) -> list[str]:
        turns = [{"role": role, "content": _MARK} for role in roles]
        found = jinja.attempt(turns, prompt=True).removeprefix(start).split(_MARK)
        # Go's strings are JSON's. Two quotes in a row would end the Modelfile's text.
        quoted = (re.sub(r'\\"(?=.)', r"\\x22", json.dumps(gap, ensure_ascii=False)) for gap in found)
        return [f"{{{{ {gap} }}}}" for gap in quoted] if len(found) == len(roles) + 1 else []

    if not (between := gaps("user", "assistant", "user")):  # the template drops, repeats or refuses earlier turns
        return None
    opening, before_answer, before_question, cue = between
    before_system, after_system, _ = gaps("system", "user") or (opening, '{{ "\\n\\n" }}', "")
    return (
        f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}"
        "{{ range $i, $turn := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if $last }}}}{cue}{{{{ else }}}}{before_answer}{{{{ end }}}}"
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{{{{ if not $last }}}}{before_question}{{{{ end }}}}'
        "{{ end }}{{ end }}"
    )
