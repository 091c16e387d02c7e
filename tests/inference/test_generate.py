"""`truestep generate`."""

import os
import signal

import peft
import pytest
import transformers

from tests.inference.commands import own_completions, read_rows, run_command, try_command
from tests.support.jobs import train
from tests.support.models import text_rows, token_rows, write_rows
from truestep.cli.main import main

pytestmark = pytest.mark.gpu
PROMPTS = [row["first"] for row in text_rows(13)]


@pytest.fixture
def job(tiny_model, tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", [{"id": index, "prompt": prompt} for index, prompt in enumerate(PROMPTS)])
    files = {"input_file": rows, "output_file": tmp_path / "out.jsonl"}
    return {"model_name_or_path": tiny_model("llama"), "max_new_tokens": 6, "batch_size": 3, **files}


def completions(job):
    rows = read_rows(job["output_file"])
    assert [row["id"] for row in rows] == list(range(len(PROMPTS)))
    return [row["completion"] for row in rows]


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [
        ("llama", 1, {"compile": "aot_eager"}),
        ("mistral", 2, {}),
        ("bloom", 1, {}),
        ("mistral", 2, {"tensor_parallel": 2}),
    ],
)
def test_rows_come_out_in_order_with_transformers_completions(job, tiny_model, name, ranks, settings):
    heads = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2} if name == "mistral" else {}
    job["model_name_or_path"] = folder = tiny_model(name, **heads)
    summary = run_command("generate", ranks, **job, **settings)
    expected = own_completions(folder, PROMPTS, 6)
    assert completions(job) == expected
    assert len("".join(expected).split()) <= summary["tokens"] <= 6 * len(PROMPTS) and summary["seconds"] > 0
    assert (summary["compile_seconds"] > 0) == ("compile" in settings)
    assert sorted(path.name for path in job["output_file"].parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_samples_depend_on_the_seed_alone(job, tmp_path):
    found = []
    for ranks, batch_size, seed in [(1, 1, 7), (2, 4, 7), (1, 1, 8)]:
        job |= {"batch_size": batch_size, "seed": seed, "output_file": tmp_path / f"{ranks}-{seed}.jsonl"}
        run_command("generate", ranks, **job, temperature=1.5, top_p=0.9)
        found.append(completions(job))
    assert found[0] == found[1] != found[2]


def test_a_prompt_is_printed_up_to_a_stop_text(tiny_model):
    folder = tiny_model("mistral")
    (whole,) = own_completions(folder, ["w5 w6"], 9)
    stop = " ".join(whole.split()[4:6])
    code, output = try_command("generate", model_name_or_path=folder, prompt="w5 w6", max_new_tokens=9, stop=stop)
    assert code == 0 and whole[: whole.index(stop)] in output.splitlines()


def test_messages_go_through_the_chat_template(job, tiny_model, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model_name_or_path"])
    tokenizer.chat_template = (
        "{% for m in messages %}{{ 'w1' if m.role == 'user' else 'w2' }} {{ m.content }} </s> {% endfor %}"
        "{% if add_generation_prompt %}w2{% endif %}"
    )
    job["model_name_or_path"] = folder = tiny_model("mistral", rms_norm_eps=1e-5)
    tokenizer.save_pretrained(folder)
    turns = [{"role": "user", "content": "w7 w8"}, {"role": "assistant", "content": "w9"}]
    write_rows(job["input_file"], [{"messages": turns[:1], "completion": "mine"}, {"messages": turns}])
    run_command("generate", **job)
    expected = own_completions(folder, ["w1 w7 w8 </s> w2"], 6)[0].removeprefix("w1 w7 w8 w2")
    assert read_rows(job["output_file"]) == [
        {"messages": turns[:1], "input_completion": "mine", "completion": expected},
        {"messages": turns, "completion": expected},
    ]


@pytest.mark.parametrize("lora_r", [0, 2])
def test_a_checkpoint_and_its_run_give_the_trained_model(job, tmp_path, lora_r):
    base, run, data = job["model_name_or_path"], tmp_path / "run", write_rows(tmp_path / "t.jsonl", token_rows(8))
    train(model_name_or_path=base, train_file=data, output_dir=run, max_steps=2, learning_rate=0.05, lora_r=lora_r)
    model = transformers.AutoModelForCausalLM.from_pretrained(base if lora_r else run)
    expected = own_completions(base, PROMPTS, 6, peft.PeftModel.from_pretrained(model, run) if lora_r else model)
    assert expected != own_completions(base, PROMPTS, 6)
    for source in (run, run / "checkpoint-2"):
        job |= {"model_name_or_path": source, "output_file": tmp_path / f"{source.name}.jsonl"}
        run_command("generate", **job)
        assert completions(job) == expected


def signalled_at_row_six(argv):
    from truestep.inference.rendering import Renderer

    line = Renderer.line

    def signalling(self, row, results):
        if row["id"] == 6:
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        return line(self, row, results)

    Renderer.line = signalling
    return main(argv)


@pytest.mark.parametrize(("number", "ranks", "code"), [(signal.SIGINT, 2, 130), (signal.SIGKILL, 1, -9)])
def test_a_stopped_job_keeps_its_rows_and_goes_on(job, monkeypatch, number, ranks, code):
    monkeypatch.setenv("SIGNAL", str(int(number)))
    job["batch_size"] = 1
    assert try_command("generate", ranks, signalled_at_row_six, **job)[0] == code
    kept = job["output_file"].read_text()
    assert 0 < len(read_rows(job["output_file"])) < len(PROMPTS)
    refusal, output = try_command("generate", **job | {"max_new_tokens": 5})
    assert refusal == 2 and "the settings changed" in output and job["output_file"].read_text() == kept
    assert run_command("generate", **job | {"batch_size": 4})["resumed_rows"] >= kept.count("\n")
    assert completions(job) == own_completions(job["model_name_or_path"], PROMPTS, 6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": " "}', "line 2: the prompt is empty"),
        ('{"prompt": "' + "w1 " * 256 + '"}', "line 2: the prompt has 256 tokens"),
        ('{"prompt": "w1', "line 2"),
        ('{"other": "w1"}', "line 2: 'prompt' is missing"),
    ],
    ids=["empty", "long", "broken", "missing"],
)
def test_a_bad_row_is_refused_by_line_before_any_output(job, line, message):
    job["input_file"].write_text(f'{{"prompt": "w1"}}\n{line}\n{{"prompt": "w2"}}\n')
    code, output = try_command("generate", **job)
    assert code == 2 and message in output and not job["output_file"].exists()


def test_a_wrong_model_is_refused(job, tiny_model):
    code, output = try_command("generate", **job | {"model_name_or_path": tiny_model("llama", labels=2)})
    assert code == 2 and "is a classifier" in output
    code, output = try_command("generate", 2, **job, tensor_parallel=2)
    assert code == 2 and "does not divide" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--prompt", " "], "--prompt is empty"),
        (["--prompt", "a", "--top_p", "0.5"], "--top_p is for sampling"),
        (["--prompt", "a", "--output_file", "b.jsonl"], "does not go with --prompt"),
        (["--input_file", "in.jsonl", "--output_file", "in.jsonl"], "never replaces an output"),
        (["--input_file", ".", "--output_file", "new.jsonl"], "would be read as a part of"),
        (["--input_file", "in.jsonl", "--output_file", "out.txt"], ".jsonl or .csv"),
    ],
)
def test_mistaken_flags_are_refused(job, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    assert main(["generate", "--model_name_or_path", "any", *words]) == 2
    assert message in capsys.readouterr().err
