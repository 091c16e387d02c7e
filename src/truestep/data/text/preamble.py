"""Jinja that goes before a chat template, and brings a conversation into the form that the template takes.

It is Jinja, not Python, so that the saved template writes what was trained, wherever the model is loaded. So it
keeps to what llama.cpp's Jinja has too.
"""

import enum
import json
import re


class Need(enum.StrEnum):
    """A way in which a conversation must be adapted to a template. The preamble tests for these values."""

    CALLS_AS_TEXT = "calls as text"
    JOINED_RESULTS = "joined results"  # where two user turns may not follow each other
    JSON_ARGUMENTS = "JSON arguments"
    SHORT_IDS = "short ids"  # of nine characters, on each call and each result
    TOOLS_AS_TEXT = "tools as text"
    NO_SYSTEM_TURN = "no system turn"
    WRAPPED_TOOLS = "wrapped tools"
    DESCRIBED_TOOLS = "described tools"
    PARTS = "parts"


PREAMBLE = r"""
{%- macro truestep_text(content) -%}
    {%- for part in ([{'text': content}] if content is string else content or []) -%}{{ part.text or '' }}{%- endfor -%}
{%- endmacro -%}
{%- macro truestep_json(value) -%}
    {{- value if value is string else value | tojson -}}
{%- endmacro -%}
{%- macro truestep_id(id, number) -%}
    {%- set id = (id or number) | string -%}
    {{- id if id | length == 9 else ('000000000' ~ id | replace('_', '') | replace('-', ''))[-9:] -}}
{%- endmacro -%}
{%- set truestep = namespace(turns=[], results=0, tools=[], offer='') -%}
{%- for turn in messages -%}
    {#- llama.cpp takes a template that reads a system turn for one that accepts it. -#}
    {%- set is_kept = turn.role == 'system' and not tools and 'parts' not in truestep_needs -%}
    {%- set content = none if is_kept else turn.content -%}
    {%- set new = namespace(turn=turn, content=content, text=truestep_text(content), calls=[], is_kept=is_kept) -%}
    {%- if turn.tool_calls and 'calls as text' in truestep_needs -%}
        {%- for call in turn.tool_calls -%}
            {%- set function = call.function or call -%}
            {%- set new.text = new.text ~ ('\n' if new.text else '') ~ '<tool_call>\n{"name": '
                ~ (function.name | tojson) ~ ', "arguments": ' ~ truestep_json(function.arguments)
                ~ '}\n</tool_call>' -%}
        {%- endfor -%}
        {%- set new.turn = {'role': turn.role} -%}
        {%- set new.content = new.text -%}
    {%- elif turn.tool_calls -%}
        {%- for call in turn.tool_calls -%}
            {%- set own = namespace(call=call) -%}
            {%- if 'JSON arguments' in truestep_needs -%}
                {%- set function = {'name': call.function.name, 'arguments': truestep_json(call.function.arguments)} -%}
                {%- set own.call = {'id': call.id, 'type': 'function', 'function': function} if 'id' in call
                    else {'type': 'function', 'function': function} -%}
            {%- endif -%}
            {%- if 'short ids' in truestep_needs -%}
                {%- set id = truestep_id(call.id, loop.index) -%}
                {%- set own.call = {'id': id, 'type': 'function', 'function': own.call.function} if 'id' in call
                    else {'type': 'function', 'function': own.call.function, 'id': id} -%}
            {%- endif -%}
            {%- set new.calls = new.calls + [own.call] -%}
        {%- endfor -%}
        {%- set new.content = content or '' -%}
    {%- elif turn.role == 'tool' and 'calls as text' in truestep_needs -%}
        {%- set new.text = '<tool_response>\n' ~ new.text ~ '\n</tool_response>' -%}
        {%- set new.turn = {'role': 'user'} -%}
        {%- set new.content = new.text -%}
    {%- elif turn.role == 'tool' and 'short ids' in truestep_needs -%}
        {%- set new.id = truestep_id(turn.tool_call_id, truestep.results + 1) -%}
    {%- endif -%}
    {%- if truestep.results and new.turn.role == 'user' and 'joined results' in truestep_needs -%}
        {%- set new.turn = {'role': 'user'} -%}
        {%- set new.content = truestep.turns[-1].content ~ '\n' ~ new.text -%}
        {%- set truestep.turns = truestep.turns[:-1] -%}
    {%- endif -%}
    {%- set truestep.turns = truestep.turns + [new] -%}
    {%- set truestep.results = truestep.results + 1 if turn.role == 'tool' else 0 -%}
{%- endfor -%}
{%- if tools and 'tools as text' in truestep_needs -%}
    {%- for tool in tools -%}
        {%- set truestep.offer = truestep.offer ~ (tool | tojson) ~ '\n' -%}
    {%- endfor -%}
    {%- set truestep.offer = '<tools>\n' ~ truestep.offer ~ '</tools>' -%}
    {%- set truestep_first = truestep.turns[0] -%}
    {%- if truestep_first.turn.role == 'system' -%}
        {%- set truestep_first.content = truestep_first.text ~ '\n' ~ truestep.offer -%}
    {%- elif truestep_first.turn.role == 'user' and 'no system turn' in truestep_needs -%}
        {%- set truestep_first.content = truestep.offer ~ '\n\n' ~ truestep_first.text -%}
    {%- else -%}
        {%- set truestep_first = namespace(turn={'role': 'system'}, content=truestep.offer, calls=[]) -%}
        {%- set truestep.turns = [truestep_first] + truestep.turns -%}
    {%- endif -%}
    {%- set tools = none -%}
{%- elif tools -%}
    {%- for tool in tools -%}
        {%- set own = namespace(tool=tool) -%}
        {%- if 'function' not in tool and 'wrapped tools' in truestep_needs -%}
            {%- set own.tool = {'type': 'function', 'function': tool} -%}
        {%- endif -%}
        {#- llama.cpp, which has no dict(), gives every tool a description. -#}
        {%- if 'described tools' in truestep_needs and 'function' in own.tool
            and own.tool.function.description is not string -%}
            {%- set own.tool = dict(own.tool, function=dict(own.tool.function, description='')) -%}
        {%- endif -%}
        {%- set truestep.tools = truestep.tools + [own.tool] -%}
    {%- endfor -%}
    {%- set tools = truestep.tools -%}
{%- endif -%}
{%- set truestep.changes = truestep.turns -%}
{%- set truestep.turns = [] -%}
{%- for new in truestep.changes -%}
    {%- set turn = new.turn -%}
    {%- if 'parts' in truestep_needs and new.content is string -%}
        {%- set new.content = [{'type': 'text', 'text': new.content}] -%}
    {%- endif -%}
    {%- if new.is_kept -%}
    {%- elif cycler is defined -%}
        {%- set new.turn = dict(new.turn, content=new.content) if new.content is defined else new.turn -%}
        {%- set new.turn = dict(new.turn, tool_calls=new.calls) if new.calls else new.turn -%}
        {%- set new.turn = dict(new.turn, tool_call_id=new.id) if new.id else new.turn -%}
    {%- else -%}
        {#- This is llama.cpp's Jinja, whose turns have no other keys. An absent one is spelt 'role'. -#}
        {%- set new.turn = {
            ('name' if 'name' in turn else 'role'): turn.name,
            ('reasoning_content' if 'reasoning_content' in turn else 'role'): turn.reasoning_content,
            ('thinking' if 'thinking' in turn else 'role'): turn.thinking,
            ('tool_calls' if new.calls else 'role'): new.calls,
            ('tool_call_id' if new.id or 'tool_call_id' in turn else 'role'): new.id or turn.tool_call_id,
            'role': turn.role,
            'content': new.content
        } -%}
    {%- endif -%}
    {%- set truestep.turns = truestep.turns + [new.turn] -%}
{%- endfor -%}
{%- if truestep.turns -%}
    {%- set messages = truestep.turns -%}
{%- endif %}
"""
# Every release's preamble starts and ends so.
_SAVED = re.compile(
    r"\A\{%- set truestep_needs = (\[.*?\]) -%\}\n.*?\{%- set messages = truestep\.turns -%\}\n\{%- endif %\}\n",
    re.DOTALL,
)


def with_preamble(source: str, needs: frozenset[Need]) -> str:
    return f"{{%- set truestep_needs = {json.dumps(sorted(needs))} -%}}{PREAMBLE}{source}"


def without_preamble(source: str) -> str:
    return _SAVED.sub("", source)


def with_current_preamble(source: str) -> str:
    """A saved template, with this release's preamble in place of any that it has."""
    return _SAVED.sub(lambda saved: with_preamble("", frozenset(map(Need, json.loads(saved[1])))), source)
