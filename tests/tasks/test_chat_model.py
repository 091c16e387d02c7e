"""A base model tuned on conversations, as transformers alone then loads it."""

import pytest
import transformers

from tests.inference.commands import read_rows, run_command
from tests.support.chat import assistant, template, tokenizer_for, user
from tests.support.jobs import train
from tests.support.models import save_tiny_model, write_rows


@pytest.mark.quick
def test_it_is_given_its_tools_and_stops_after_its_answer(tmp_path):
    tokenizer, base, run = tokenizer_for(template("smollm2")), tmp_path / "base", tmp_path / "run"
    save_tiny_model(base, "llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(base)
    question, tools = [{"role": "system", "content": "Hi"}, user("Cold?")], [{"name": "sky"}]
    data = write_rows(tmp_path / "a.jsonl", [{"messages": [*question, assistant("yes")], "tools": tools}] * 2)
    output = train(model_name_or_path=base, train_file=data, output_dir=run, max_steps=40, learning_rate=0.02)
    assert "also stops at <|im_end|>" in output

    model, saved = (
        transformers.AutoModelForCausalLM.from_pretrained(run),
        transformers.AutoTokenizer.from_pretrained(run),
    )
    assert saved.decode(model.generation_config.eos_token_id) == "</s><|im_end|>"
    prompt = saved.apply_chat_template(question, tools, add_generation_prompt=True, return_tensors="pt")
    assert saved.decode(model.generate(**prompt, max_new_tokens=20)[0]) == (
        '<|im_start|>system\nHi\n<tools>\n{"name": "sky"}\n</tools><|im_end|>\n'
        "<|im_start|>user\nCold?<|im_end|>\n<|im_start|>assistant\nyes<|im_end|>"
    )
    run_command("generate", model_name_or_path=run, input_file=data, output_file=tmp_path / "out.jsonl")
    assert [row["completion"] for row in read_rows(tmp_path / "out.jsonl")] == ["yes", "yes"]
