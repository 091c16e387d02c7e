"""`init_inference` against transformers' own forward and `generate`."""

import copy
import dataclasses
import random

import pytest
import torch
import transformers
from torch import nn

import truestep
from tests.support.ranks import run_ranks
from tests.support.trees import tree_sequences
from truestep.errors import UsageError
from truestep.inference.decoding import cache
from truestep.inference.decoding.calls import GenerateCall
from truestep.inference.decoding.sampling import Request, Sampler

pytestmark = pytest.mark.gpu
EVEN_HEADS = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def prompts(lengths, device="cpu"):
    generator, width = random.Random(sum(lengths)), max(lengths)
    rows = [[0] * (width - length) + [generator.randrange(4, 97) for _ in range(length)] for length in lengths]
    ids = torch.tensor(rows, device=device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def assert_like_transformers(engine, folder, *, slots=True, forward=True):
    """Tokens and each step's logits at batch 1 and 8, with rows that end at different steps, and the forward."""
    reference = load(folder).to(engine.device)
    for lengths in ([13], [1, 30, 7, 2, 19, 7, 41, 4]):
        inputs = prompts(lengths, engine.device)
        options = {"max_new_tokens": 8, "do_sample": False}
        if len(lengths) > 1:
            free = reference.generate(**inputs, **options)
            options["eos_token_id"] = [free[0, -7].item(), free[4, -4].item()]
        expected = reference.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
        assert torch.equal(engine.generate(**inputs, **options), expected.sequences)
        if forward:
            real = inputs["attention_mask"].bool()
            torch.testing.assert_close(engine(**inputs).logits[real], reference(**inputs).logits[real])

        def compare(request, logits, expected=expected):
            torch.testing.assert_close(logits, expected.logits[len(request.tokens) - 1][request.index])

        call = GenerateCall(engine.module, inputs["input_ids"], options)
        with engine._placed.decoding() as generator:
            assert generator.prepare(call.capacity, engine._placed.compiler) == slots
            if slots:  # with fewer slots than rows, so that some join midway
                sampler = dataclasses.replace(call.sampler(), watch=compare)
                list(generator.decoder.steps(call.requests, sampler, 3, call.capacity))
                assert torch.equal(call.result(), expected.sequences)


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize(
    "name", ["llama", "qwen2", "mistral", "gemma2", "granite", "mixtral", "gpt2", "gpt_neox", "opt"]
)
def test_eager_equals_transformers(tiny_model, name):
    assert_like_transformers(truestep.init_inference(tiny_model(name)), tiny_model(name))


@pytest.mark.parametrize("name", ["bloom", "mamba"])
def test_other_architectures_fall_back_with_a_notice(tiny_model, name, capsys):
    assert_like_transformers(truestep.init_inference(tiny_model(name)), tiny_model(name), slots=False)
    assert capsys.readouterr().err.count("runs transformers' own generate") == 1


@pytest.mark.parametrize(("name", "backend"), [("llama", "inductor"), ("mistral", "aot_eager"), ("gpt2", "aot_eager")])
def test_compiled_equals_transformers_and_thirty_lengths_compile_nothing(tiny_model, name, backend):
    torch.compiler.reset()
    engine = truestep.init_inference(tiny_model(name))
    engine.compile(backend, {"fullgraph": True})
    engine.generate(**prompts([3]), max_new_tokens=1)
    warm = engine.compile_report()
    assert warm["used"] and warm["graph_breaks"] == 0
    for length in range(1, 91, 3):
        engine.generate(**prompts([length] * (1 + length % 4)), max_new_tokens=3)
    assert engine.compile_report()["graphs"] == warm["graphs"]
    assert_like_transformers(engine, tiny_model(name), forward=name == "gpt2")  # it has graphs of its own


@pytest.mark.parametrize("slots", [1, 3, 20])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt2"])
def test_a_shared_start_is_computed_once_and_changes_no_logit(tiny_model, monkeypatch, name, slots):
    monkeypatch.setattr(cache, "_QUERIES", 16)
    monkeypatch.setattr(cache, "_LEAST_READ_ONCE", 32)
    engine, draw = truestep.init_inference(tiny_model(name)), random.Random(slots)
    reference, computed = load(tiny_model(name)).to(engine.device), []

    def compare(request, logits):
        ids = torch.tensor([request.prompt + request.tokens[:-1]], device=engine.device)
        torch.testing.assert_close(logits, reference(ids).logits[0, -1])

    def prompt_tokens(prompts):
        computed.clear()
        requests = [Request(index, prompt, draw.randint(1, 4)) for index, prompt in enumerate(prompts)]
        with engine._placed.decoding() as generator:
            list(generator.decoder.steps(requests, Sampler(watch=compare), slots, 210))
        assert all(request.finished for request in requests)
        return sum(computed) - sum(len(request.tokens) - 1 for request in requests)

    engine.get_input_embeddings().register_forward_pre_hook(lambda _, args: computed.append(args[0].numel()))
    prompt_tokens(tree_sequences(20, slots))
    if engine.device.type == "cpu":  # CUDA graphs replay no hook
        assert prompt_tokens([[5] * 100 + [6 + row] * 7 for row in range(9)]) == 100 + 9 * 7


def split_in_two(folders):
    for folder in folders:
        engine = truestep.init_inference(folder, tensor_parallel=2)
        assert sum(map(torch.numel, engine.parameters())) < 0.8 * load(folder).num_parameters()
        assert_like_transformers(engine, folder)
    engine.compile("aot_eager")
    assert_like_transformers(engine, folder, forward=False)
    return engine.compile_report()


def test_tensor_parallel_equals_transformers(tiny_model):
    folders = [tiny_model(name, **EVEN_HEADS, num_key_value_heads=2) for name in ("llama", "qwen2", "mistral")]
    report = run_ranks(2, split_in_two, folders)[0]
    assert report["used"] and not report["graph_breaks"], report


def test_a_wrong_cache_is_caught_at_the_start(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(cache.SlotCache, "move", lambda *_: None)
    assert_like_transformers(truestep.init_inference(tiny_model("llama")), tiny_model("llama"), slots=False)
    assert "its logits differ" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "is_fast"),
    [
        ({"repetition_penalty": 1.7, "max_length": 24}, True),
        ({"min_new_tokens": 3, "eos_token_id": list(range(4, 80))}, True),
        ({"generation_config": transformers.GenerationConfig(max_new_tokens=5)}, True),
        ({"do_sample": True, "top_k": 1}, True),
        ({"num_beams": 3, "max_new_tokens": 4}, False),
        ({"no_repeat_ngram_size": 1}, False),
    ],
)
def test_generate_follows_transformers_settings(tiny_model, options, is_fast, capsys):
    engine = truestep.init_inference(model := load(tiny_model("llama")))
    ids = prompts([4, 9], engine.device)["input_ids"]
    assert torch.equal(engine.generate(ids, **options), model.generate(ids, **options))
    assert ("own generate" not in capsys.readouterr().err) == is_fast


def test_samples_follow_the_nucleus(tiny_model):
    engine, ids = truestep.init_inference(tiny_model("llama")), prompts([2])["input_ids"]
    scores = engine(ids).logits[:, -1].cpu() / 0.3
    expected = transformers.TopPLogitsWarper(0.6)(None, scores).softmax(-1)[0]
    torch.manual_seed(0)
    options = {"do_sample": True, "temperature": 0.3, "top_p": 0.6, "top_k": 0, "max_new_tokens": 1}
    found = engine.generate(ids.expand(3000, -1), **options)[:, -1].cpu().bincount(minlength=97) / 3000
    assert not found[expected == 0].any()
    assert ((found - expected).abs() <= 4 * (expected / 3000).sqrt()).all()


def test_changed_weights_are_used_and_the_model_stays_trainable(tiny_model):
    model, inputs = load(tiny_model("llama")), prompts([6])
    engine = truestep.init_inference(model)
    inputs = {name: value.to(engine.device) for name, value in inputs.items()}
    before = engine.generate(**inputs)
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data.mul_(-9)
    assert torch.equal(engine.generate(**inputs), model.generate(**inputs))
    assert not torch.equal(engine.generate(**inputs), before)
    model(**inputs).logits.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_any_module_compiles_once_and_keeps_its_names():
    model, graphs = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5), nn.Linear(6, 2)), []
    reference, engine = copy.deepcopy(model).eval(), truestep.init_inference(model, dtype="fp32")
    assert not engine.is_compiled
    engine.compile(lambda graph, _: graphs.append(graph) or graph.forward)
    engine.compile("no such backend")
    for rows in (3, 5, 8):
        torch.testing.assert_close(engine(inputs := torch.randn(rows, 4)).cpu(), reference(inputs))
    assert engine.is_compiled and len(graphs) == 1
    assert list(engine.state_dict()) == list(engine.module.state_dict()) == list(reference.state_dict())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda folder: truestep.init_inference(folder, tensor_parallel=2), "does not divide the model's 3 attention"),
        (lambda folder: truestep.init_inference(folder, dtype=torch.int8), "dtype cannot be"),
        (lambda folder: truestep.init_inference(folder / "absent"), "no such folder"),
        (lambda folder: truestep.init_inference(folder).compile("eager", {"speed": 9}), "cannot hold 'speed'"),
        (lambda folder: truestep.init_inference(folder).generate(**prompts([3, 0])), "Row 1 of input_ids is empty"),
        (lambda folder: truestep.init_inference(folder).generate(**prompts([300])), "256 positions"),
        (lambda folder: truestep.init_inference(nn.Linear(2, 2)).generate(), "cannot generate"),
    ],
)
def test_mistakes_are_refused(tiny_model, call, message):
    with pytest.raises(UsageError, match=message):
        call(tiny_model("llama"))
