"""Completions at each evaluation of a training run."""

import copy
import json

import pytest
import torch
import transformers

import truestep
from tests.inference.commands import own_completions, read_rows
from tests.support.jobs import always_sharded, read_steps, train
from tests.support.models import save_tiny_model, token_rows, write_rows
from tests.support.ranks import run_ranks
from truestep.data.columns import Schema
from truestep.data.readers.table import Row, Tally
from truestep.inference.text import TextFormat

PROMPTS = ["w1 w2 w3", "w40", "w7 w8 w9 w10 w11"]


@pytest.fixture
def job(tmp_path):
    data = write_rows(tmp_path / "train.jsonl", token_rows(4))
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    return {"train_file": data, "validation_file": data, "sample_prompts": prompts, "max_steps": 2, "eval_steps": 1}


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("mistral", {"deepspeed": always_sharded(3)}),
        ("mistral", {"engine": "fsdp"}),
        ("bloom", {"deepspeed": always_sharded(3)}),
    ],
    ids=["zero3", "fsdp", "zero3-padded"],
)
def test_sharded_ranks_that_finish_apart_give_the_saved_models_completions(job, tmp_path, name, layout):
    folder = save_tiny_model(tmp_path / "model", name, eos_token_id=list(range(3, 97, 3)), tie_word_embeddings=False)
    layout = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in layout.items()}
    train(2, model_name_or_path=folder, output_dir=tmp_path / "run", **job, **layout)
    samples = read_rows(tmp_path / "run/samples.jsonl")
    assert [(sample["step"], sample["row"]["prompt"]) for sample in samples] == [
        (n, p) for n in (1, 2) for p in PROMPTS
    ]
    # transformers shows an end token that is an ordinary word.
    expected = [text.split() for text in own_completions(tmp_path / "run", PROMPTS, 128)]
    expected = [words[:-1] if words and int(words[-1][1:]) % 3 == 2 else words for words in expected]
    assert [sample["completion"].split() for sample in samples[3:]] == expected
    assert max(len(expected[0]), len(expected[2])) != len(expected[1])  # rank 0's rows, and rank 1's


def test_sampling_leaves_training_as_it_was(job, tmp_path):
    job["model_name_or_path"] = save_tiny_model(tmp_path / "model", "gpt2", dropout=0.1)
    train(output_dir=tmp_path / "with", **job)
    train(output_dir=tmp_path / "without", **job | {"sample_prompts": None})
    found, expected = ([step["loss"] for step in read_steps(tmp_path / run)] for run in ("with", "without"))
    assert found == expected


@pytest.mark.parametrize(("completion", "separator"), [("b", "\n"), (" b", "")])
def test_a_tuned_model_is_prompted_as_it_was_trained(tmp_path, completion, separator):
    folder = save_tiny_model(tmp_path / "model", "llama")
    vocabulary = {token: index for index, token in enumerate(["a", "b", "\u0120", "<|endoftext|>", "\u010a"])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    data = write_rows(tmp_path / "train.jsonl", [{"prompt": "a", "completion": completion}])
    train(model_name_or_path=folder, train_file=data, output_dir=tmp_path / "run", max_steps=1)
    for source, expected in ((folder, "a"), (tmp_path / "run", "a" + separator)):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        text = TextFormat(tokenizer, transformers.AutoConfig.from_pretrained(source), 4)
        request = text.request(0, Row({"prompt": "a"}, "", 1), Schema("completions", ("prompt",)), Tally())
        assert tokenizer.decode(request.prompt) == expected


def generate_inside_an_engine(folder, layout, run):
    with truestep.init(output_dir=run, layout=truestep.Layout(**layout, mixed_precision="no"), report_to=()) as context:
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder).to(context.device)
        engine = context.wrap(copy.deepcopy(reference), context.recipe_optimizer)
        rank = context.distributed.rank
        ids, options = torch.tensor([[5 + rank, 9]], device=context.device), {"max_new_tokens": 2 + 4 * rank}
        with torch.no_grad():
            found = engine.run(lambda model: model.generate(ids, **options, synced_gpus=True))
        assert torch.equal(found, reference.generate(ids, **options))
        return found.shape[1]


@pytest.mark.parametrize("layout", [{"deepspeed": always_sharded(3)}, {"engine": "fsdp"}], ids=["zero3", "fsdp"])
def test_a_trial_can_generate_by_itself(tiny_model, tmp_path, layout):
    assert run_ranks(2, generate_inside_an_engine, tiny_model("llama"), layout, tmp_path / "run") == [4, 8]
