"""`truestep chat`, and `--system`."""

import functools
import json
import os
import pty
import select
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from tests.inference.commands import read_rows, run_command, try_command
from tests.support.chat import assistant, user
from tests.support.models import save_tiny_model, write_rows
from tests.support.ranks import run_ranks
from truestep.cli.main import main

TEMPLATE = (
    "{% for m in messages %}{{ {'system': 'w0', 'user': 'w1', 'assistant': 'w2'}[m.role] }} {{ m.content }} </s> "
    "{% endfor %}{% if add_generation_prompt %}w2{% endif %}"
)
SYSTEM = {"role": "system", "content": "w50 w51"}


def chat_model(path, architecture="mistral", template=TEMPLATE, **changes):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tiny_model(path, architecture, **changes))
    tokenizer.chat_template = template
    tokenizer.save_pretrained(path)
    return path


def own_answer(folder, messages, max_new_tokens=5):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def piped(text, answers, argv):
    reader, writer = os.pipe()
    os.write(writer, text)
    os.close(writer)
    sys.stdin = os.fdopen(reader)
    os.dup2(os.open(answers, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    return main([argv[0], argv[2], *argv[3:]])  # the model without its flag


def chat(folder, text, **settings):
    """The exit code, standard output and standard error."""
    answers = folder.parent / "answers"
    entry = functools.partial(piped, text, answers)
    code, errors = try_command("chat", 1, entry, model_name_or_path=folder, max_new_tokens=5, **settings)
    return code, answers.read_text(), errors


@pytest.mark.quick(cases=1)
@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["mistral", "bloom"])
def test_piped_lines_get_transformers_answers(tmp_path, architecture):
    folder, messages = chat_model(tmp_path / "model", architecture), [SYSTEM]
    for question in ("w7 w8", "w9\nw10", "w11"):
        messages += [user(question), assistant(own_answer(folder, [*messages, user(question)]))]
    expected = [turn["content"] for turn in messages[2::2]]
    text = b"w7 w8\r\n\nw9\\\nw10\nw11\n/clear\nw7 w8"
    code, answers, errors = chat(folder, text, system=SYSTEM["content"])
    assert (code, answers.splitlines()) == (0, [*expected, expected[0]])
    assert "Answer 1 was cut at --max_new_tokens 5" in errors


def test_a_long_conversation_loses_its_oldest_exchanges_and_says_so(tmp_path):
    folder = chat_model(tmp_path / "model", max_position_embeddings=36)
    code, output, errors = chat(folder, b"w7 w8\nw9 w10\nw11 w12\nw13 w14\n/exit\nw15\n", system="w50 w51", json=True)
    messages = json.loads(output)["messages"]
    assert code == 0 and len(messages) == 9
    # An exchange has 11 tokens and the rest of a prompt 9, so two exchanges just leave an answer its 5.
    assert messages[6]["content"] == own_answer(folder, messages[:6])
    assert messages[8]["content"] == own_answer(folder, [SYSTEM, *messages[3:8]])
    assert errors.count("outgrown") == 1 and "Message 4: the conversation has outgrown the model's 36" in errors


@pytest.mark.parametrize(
    ("template", "text", "message"),
    [
        (TEMPLATE, b"w1 " * 300, "Message 1: the prompt has 307 tokens"),
        (TEMPLATE, b"caf\xe9", "Message 1 is not text"),
        (TEMPLATE.replace("in messages", "in messages if m.role != 'system'"), b"w1", "--system: the tokenizer's"),
    ],
    ids=["long", "bytes", "system"],
)
def test_what_the_model_cannot_read_is_refused(tmp_path, template, text, message):
    code, answers, errors = chat(chat_model(tmp_path / "model", template=template), text, system="w50 w51")
    assert (code, answers) == (2, "") and message in errors


def in_terminal(name, argv):
    from truestep.inference.decoding.sampling import Sampler

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    os.login_tty(os.open(name, os.O_RDWR))
    sys.stdin, advance = os.fdopen(0), Sampler.advance

    def stalling(self, requests, logits):
        if 4 + 77 in requests[0].prompt[-3:] and len(requests[0].tokens) == 2:  # after w77, until Ctrl-C
            time.sleep(60)
        advance(self, requests, logits)

    Sampler.advance = stalling
    return main(argv)


def test_keys_in_a_terminal(tmp_path):
    folder, (terminal, its_end) = chat_model(tmp_path / "model"), pty.openpty()
    part = own_answer(folder, [user("w77")], 2)
    then = own_answer(folder, [user("w77"), assistant(part), user("w8 w9")])

    def type_until(keys, expected="", then_a_prompt=True):
        os.write(terminal, keys)
        shown = b""
        while expected.encode() not in shown or (then_a_prompt and not shown.endswith(b">>> ")):
            assert select.select([terminal], [], [], 60)[0], shown
            shown += os.read(terminal, 1 << 16)

    with ThreadPoolExecutor() as pool, os.fdopen(terminal, "rb"), os.fdopen(its_end, "rb"):
        argv = ["chat", str(folder), "--max_new_tokens", "5"]
        codes = pool.submit(run_ranks, 1, in_terminal, os.ttyname(its_end), argv)
        type_until(b"")
        type_until(b"w77\r", part, False)
        type_until(b"\x03")  # stops the answer
        type_until(b"w5", "w5", False)
        time.sleep(0.1)  # readline misses a signal that comes while it handles a key
        type_until(b"\x03", "ends the chat.")  # drops the line
        type_until(b"w1 " * 300 + b"\r", "Shorten it")
        type_until(b"w9\x01w8 \r", f"{then}\r\n")  # Ctrl-A goes to the line's start
        os.write(terminal, b"\x04")
        assert codes.result() == [0]


def test_generate_opens_each_conversation_with_the_system_message(tmp_path):
    folder, other = chat_model(tmp_path / "model"), {"role": "system", "content": "w60"}
    turns = [user("w7"), assistant("w8"), user("w9")]
    rows = write_rows(tmp_path / "in.jsonl", [{"messages": turns}, {"messages": [other, *turns]}])
    job = {"model_name_or_path": folder, "max_new_tokens": 5, "system": SYSTEM["content"]}
    summary = run_command("generate", **job, input_file=rows, output_file=tmp_path / "out.jsonl")
    found = [row["completion"].strip() for row in read_rows(tmp_path / "out.jsonl")]
    assert found == [own_answer(folder, [opening, *turns]) for opening in (SYSTEM, other)]
    assert any("a system message of its own" in notice for notice in summary["notices"])
    assert run_command("generate", **job, prompt="w7")["completion"].strip() == own_answer(folder, [SYSTEM, turns[0]])


def test_max_pixels_is_refused_for_a_model_that_reads_only_text(tiny_model, capfd):
    assert main(["chat", str(tiny_model("llama")), "--max_pixels", "100"]) == 2
    assert "reads only text" in capfd.readouterr().err
