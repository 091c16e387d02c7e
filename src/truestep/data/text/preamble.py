"""Jinja that goes before a chat template, and brings a conversation into the form that the template takes.

It is Jinja, not Python, so that the saved template writes what was trained, wherever the model is loaded.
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
    {{- content if content is string else (content or []) | map(attribute='text') | join -}}
{%- endmacro -%}
{%- macro truestep_json(value) -%}
    {{- value if value is string else value | tojson -}}
{%- endmacro -%}
{%- macro truestep_id(id, number) -%}
    {%- set id = (id or number) | string -%}
    {{- id if id | length == 9 else ('000000000' ~ id | replace('_', '') | replace('-', ''))[-9:] -}}
{%- endmacro -%}
{%- set truestep = namespace(turns=[], results=0) -%}
{%- for turn in messages -%}
    {%- set new = namespace(turn=turn, text=truestep_text(turn.content), calls=[]) -%}
    {%- if turn.tool_calls and 'calls as text' in truestep_needs -%}
        {%- for call in turn.tool_calls -%}
            {%- set function = call.function or call -%}
            {%- set new.text = new.text ~ ('\n' if new.text else '') ~ '<tool_call>\n{"name": ' ~ function.name | tojson
                ~ ', "arguments": ' ~ truestep_json(function.arguments) ~ '}\n</tool_call>' -%}
        {%- endfor -%}
        {%- set new.turn = {'role': turn.role, 'content': new.text} -%}
    {%- elif turn.tool_calls -%}
        {%- for call in turn.tool_calls -%}
            {%- if 'JSON arguments' in truestep_needs -%}
                {%- set function = dict(call.function, arguments=truestep_json(call.function.arguments)) -%}
                {%- set call = dict(call, function=function) -%}
            {%- endif -%}
            {%- if 'short ids' in truestep_needs -%}
                {%- set call = dict(call, id=truestep_id(call.id, loop.index)) -%}
            {%- endif -%}
            {%- set new.calls = new.calls + [call] -%}
        {%- endfor -%}
        {%- set new.turn = dict(turn, content=new.text, tool_calls=new.calls) -%}
    {%- elif turn.role == 'tool' and 'calls as text' in truestep_needs -%}
        {%- set new.text = '<tool_response>\n' ~ new.text ~ '\n</tool_response>' -%}
        {%- set new.turn = {'role': 'user', 'content': new.text} -%}
    {%- elif turn.role == 'tool' and 'short ids' in truestep_needs -%}
        {%- set new.turn = dict(turn, tool_call_id=truestep_id(turn.tool_call_id, truestep.results + 1)) -%}
    {%- endif -%}
    {%- if truestep.results and new.turn.role == 'user' and 'joined results' in truestep_needs -%}
        {%- set new.turn = {'role': 'user', 'content': truestep.turns[-1].content ~ '\n' ~ new.text} -%}
        {%- set truestep.turns = truestep.turns[:-1] -%}
    {%- endif -%}
    {%- set truestep.turns = truestep.turns + [new.turn] -%}
    {%- set truestep.results = truestep.results + 1 if turn.role == 'tool' else 0 -%}
{%- endfor -%}
{%- set messages = truestep.turns -%}
{%- if tools and 'tools as text' in truestep_needs -%}
    {%- set truestep.offer = '<tools>\n' ~ tools | map('tojson') | join('\n') ~ '\n</tools>' -%}
    {%- set truestep.first = truestep_text(messages[0].content) -%}
    {%- if messages[0].role == 'system' -%}
        {%- set messages = [dict(messages[0], content=truestep.first ~ '\n' ~ truestep.offer)] + messages[1:] -%}
    {%- elif messages[0].role == 'user' and 'no system turn' in truestep_needs -%}
        {%- set messages = [dict(messages[0], content=truestep.offer ~ '\n\n' ~ truestep.first)] + messages[1:] -%}
    {%- else -%}
        {%- set messages = [{'role': 'system', 'content': truestep.offer}] + messages -%}
    {%- endif -%}
    {%- set tools = none -%}
{%- elif tools -%}
    {%- set truestep.tools = [] -%}
    {%- for tool in tools -%}
        {%- if 'function' not in tool and 'wrapped tools' in truestep_needs -%}
            {%- set tool = {'type': 'function', 'function': tool} -%}
        {%- endif -%}
        {%- if 'function' in tool and not tool.function.description and 'described tools' in truestep_needs -%}
            {%- set tool = dict(tool, function=dict(tool.function, description='')) -%}
        {%- endif -%}
        {%- set truestep.tools = truestep.tools + [tool] -%}
    {%- endfor -%}
    {%- set tools = truestep.tools -%}
{%- endif -%}
{%- if 'parts' in truestep_needs -%}
    {%- set truestep.turns = [] -%}
    {%- for turn in messages -%}
        {%- set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content -%}
        {%- set truestep.turns = truestep.turns + [dict(turn, content=parts)] -%}
    {%- endfor -%}
    {%- set messages = truestep.turns -%}
{%- endif %}
"""
_SAVED = re.compile(r"\A\{%- set truestep_needs = \[.*\] -%\}" + re.escape(PREAMBLE))


def with_preamble(source: str, needs: frozenset[Need]) -> str:
    return f"{{%- set truestep_needs = {json.dumps(sorted(needs))} -%}}{PREAMBLE}{source}"


def without_preamble(source: str) -> str:
    return _SAVED.sub("", source)
