"""`truestep export --format gguf`, with llama.cpp's own converter and server. `make llama-cpp` fetches them."""

import json
import shutil
import string
from pathlib import Path

import jinja2
import pytest
import tokenizers
import transformers

from tests.data.test_templates import AGENT, MOVING_TOOLS, PLAIN
from tests.support.chat import TEMPLATES, TOOLS, assistant, call, result, template, user
from tests.support.jobs import flags, train
from tests.support.models import save_tiny_model, write_rows
from tests.support.ranks import try_ranks
from truestep.cli.main import main
from truestep.data.text.preamble import Need, with_current_preamble, with_preamble
from truestep.data.text.template import PLAIN_TEMPLATE, ChatTemplate
from truestep.tools.gguf.llama_cpp import LlamaCpp
from truestep.tools.gguf.modelfile import modelfile

CHECKOUT = Path(__file__).parents[2] / ".llama-cpp"
needs_llama_cpp = pytest.mark.skipif(not (CHECKOUT / "convert_hf_to_gguf.py").exists(), reason="run make llama-cpp")
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32}  # q8_0 has blocks of 32
ROWS = [
    {"messages": [user("Cold?"), assistant("yes")]},
    {"messages": [{"role": "system", "content": "Be brief"}, user("Café?"), assistant("no")]},
    {"messages": [user("Oslo?"), call("Oslo"), result("Oslo"), assistant("yes")], "tools": TOOLS},
]


def letter_tokenizer(source):
    """Of the kind that llama.cpp reads as SentencePiece's, with a token for each letter and byte."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    core.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    decoders = tokenizers.decoders
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    special = {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": ["<|im_start|>", "<|im_end|>"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special, chat_template=source)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """An adapter, on a model whose template knows no tools and writes neither its start token nor its end token."""
    root, tokenizer = tmp_path_factory.mktemp("gguf"), letter_tokenizer(template("smollm2"))
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 1024}
    tokenizer.save_pretrained(save_tiny_model(root / "base", "llama", **SIZES, **tokens))
    job = {"train_file": write_rows(root / "a.jsonl", ROWS), "lora_r": 16, "max_steps": 40, "learning_rate": 0.01}
    train(model_name_or_path=root / "base", output_dir=root / "run", **job)
    return root / "run"


def try_export(model, **settings):
    words = ["export", str(model), *flags(**{"format": "gguf", "llama_cpp": CHECKOUT} | settings)]
    (outcome,) = try_ranks(1, main, words)
    assert not outcome.error, outcome.output
    return outcome.exit_code or outcome.value, outcome.output


@pytest.fixture(scope="module")
def exported(run):
    code, output = try_export(run, quantize="F32", json=True)
    assert code == 0, output
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


@needs_llama_cpp
@pytest.mark.gpu
def test_the_file_reads_and_answers_as_the_trained_model(run, exported):
    check = exported["check"]
    assert check["prompts"] == check["same_prompt_tokens"] == check["same_answers"] == check["same_stop"] == 4
    assert check["with_tools"] == 1 and check["stopped"] >= 3 and check["largest_divergence"] < 1e-4
    assert sorted(path.name for path in (run / "gguf-f32").iterdir()) == ["Modelfile", "model.gguf"]
    assert 'PARAMETER stop "<|im_end|>"' in (run / "gguf-f32/Modelfile").read_text()
    with LlamaCpp.find(CHECKOUT, "f32").serving(run / "gguf-f32/model.gguf", 1024) as server:
        (choice,) = server.ask("/v1/chat/completions", messages=[user("Cold?")], temperature=0)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("yes", "stop")


@needs_llama_cpp
def test_quantizing_is_the_default_and_its_divergence_is_printed(run):
    code, output = try_export(run)
    assert code == 0 and "the same prompt tokens   4 of 4" in output, output
    assert 1e-8 < float(output.split("KL divergence")[1].split()[0]) < 0.05
    assert (run / "gguf-q8_0/model.gguf").stat().st_size < (run.parent / "base/model.safetensors").stat().st_size / 2


@needs_llama_cpp
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("{{ dict(a=1).a }}", "llama-server"),  # llama.cpp has no dict()
        ("{{ 'Hi' if cycler is defined }}", "in llama.cpp the chat template writes"),
    ],
)
def test_a_damaged_template_fails_the_check_and_leaves_nothing(run, tmp_path, damage, message):
    model = shutil.copytree(run.parent / "base", tmp_path / "model")
    (model / "chat_template.jinja").write_text(damage + template("smollm2"))
    code, output = try_export(model, quantize="f32", output_dir=tmp_path / "out")
    assert code != 0 and "has failed its check, so none is written" in output and message in output, output
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@needs_llama_cpp
def test_an_end_token_that_llama_cpp_passes_fails_the_check(run, tmp_path):
    model = shutil.copytree(run.parent / "base", tmp_path / "model")
    transformers.GenerationConfig(eos_token_id=list(range(2, 200))).save_pretrained(model)
    code, output = try_export(model, quantize="f32", output_dir=tmp_path / "out")
    assert code != 0 and "llama.cpp goes on after" in output and not (tmp_path / "out").exists(), output


@pytest.mark.quick
def test_the_modelfile_has_the_templates_text_or_no_template():
    text = modelfile("a.gguf", letter_tokenizer(template("smollm2")), [2], is_chat=True)
    assert r'{{ if $last }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}' in text
    forgetful = letter_tokenizer("{{ messages[-1].content }}")
    assert modelfile("a.gguf", forgetful, [2], is_chat=True) == 'FROM ./a.gguf\nPARAMETER stop "</s>"\n'


@pytest.mark.quick
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"llama_cpp": "."}, "git clone --depth 1"),
        ({"dtype": "bf16"}, "--dtype does not go with --format gguf"),
        ({"format": "model", "output_dir": "out"}, "--llama_cpp does not go with --format model"),
    ],
)
def test_refusals(tmp_path, settings, message):
    code, output = try_export(tmp_path, **settings)
    assert code == 2 and message in output


# llama.cpp knows two early templates of Gemma 4 by their text, and rewrites the conversation for them.
SOURCES = {path.stem: path.read_text() for path in sorted(TEMPLATES.glob("*.jinja")) if "training" not in path.stem}
SOURCES = {name: text for name, text in SOURCES.items() if name not in ("gemma4_v2", "gemma4_v6")}
CONVERSATIONS = [
    (PLAIN[:3], None),
    ([{"role": "system", "content": "S"}, PLAIN[0]], TOOLS),
    (AGENT[:-1], TOOLS),
    ([user("A"), call("Oslo", "Rome"), result("Oslo"), result("Rome")], TOOLS),
]


@needs_llama_cpp
def test_adapted_templates_write_the_same_in_llama_cpp(run, exported, tmp_path):
    """One template stands for all that need the same adaptations."""
    tokenizer, by_needs = letter_tokenizer(None), {}
    for tokenizer.chat_template in (None, MOVING_TOOLS, *SOURCES.values()):
        by_needs.setdefault((own := ChatTemplate(tokenizer)).needs, own.adapted)
    assert by_needs.pop(frozenset()) and set().union(*by_needs) == set(Need)
    tokenizer.eos_token, options = "<|im_end|>", ["--chat-template-file", tmp_path / "a.jinja", "--reasoning", "off"]
    for needs, tokenizer.chat_template in by_needs.items():
        (tmp_path / "a.jinja").write_text(tokenizer.chat_template)
        with LlamaCpp.find(CHECKOUT, "f32").serving(run / "gguf-f32/model.gguf", 256, options) as server:
            for messages, tools in CONVERSATIONS:
                given = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
                try:
                    expected = tokenizer.apply_chat_template(messages, tools, **given)
                except jinja2.TemplateError:  # a system turn, which this template does not take
                    assert messages[0]["role"] == "system"
                    continue
                found = server.ask("/apply-template", messages=messages, tools=tools or [])["prompt"]
                assert found.removeprefix("<s>") == expected.removeprefix("<s>"), needs


@pytest.mark.quick
def test_a_template_that_an_earlier_release_saved_gets_the_current_preamble():
    earlier = (Path(__file__).parents[1] / "released/c76a528-chat_template.jinja").read_text()
    assert "map('tojson')" in earlier
    assert with_current_preamble(earlier) == with_preamble(
        PLAIN_TEMPLATE, frozenset({Need.CALLS_AS_TEXT, Need.TOOLS_AS_TEXT})
    )
