import json
import os
from pathlib import Path

import pytest

from tests.support.data import prepare

CORPUS = ["the cat sat on the mat.\n\nA dog ran to the park, and the cat ran too.", "Question: why? Answer: yes, no"]
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]


@pytest.fixture(autouse=True)
def data_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "data"


@pytest.fixture
def shared_data():
    folder = Path(os.environ.get("TRUESTEP_SHARED", Path(__file__).parents[3] / "shared")) / "data"
    if not folder.is_dir():
        pytest.skip(f"the public data sets are not in {folder}: set TRUESTEP_SHARED")
    return folder


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text, or a list of rows as JSON Lines."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture(scope="session")
def make_tokenizer():
    """A tiny BPE: like GPT-2's, like Llama's (a start token, and a space before the text) or like BERT's."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    def make(style="gpt", chat_template=None):
        backend = Tokenizer(models.BPE())
        options = {"eos_token": "</s>", "pad_token": "</s>", "extra_special_tokens": SPECIAL[2:]}
        if style == "llama":
            backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
            backend.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
            backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
            backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
            alphabet = ["▁", "\n", *map(chr, range(33, 127))]
            options["bos_token"] = "<s>"
        else:
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = decoders.ByteLevel()
            alphabet = pre_tokenizers.ByteLevel.alphabet()
        if style == "bert":
            backend.post_processor = processors.TemplateProcessing(
                single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 0), ("</s>", 1)]
            )
            options = {"pad_token": "</s>", "model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
        trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
        backend.train_from_iterator(CORPUS, trainer)
        return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **options)

    return make


@pytest.fixture(scope="session")
def gpt(make_tokenizer):
    return make_tokenizer("gpt")


@pytest.fixture(scope="session")
def bert(make_tokenizer):
    return make_tokenizer("bert")


@pytest.fixture
def prepared():
    return prepare
