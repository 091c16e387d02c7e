"""Tiny taggers and encoder-decoders, their data, and their losses for the plain reference."""

import json
import random
from unittest import mock

import peft
import pytest
import tokenizers
import torch
import transformers
from torch.nn.functional import cross_entropy

from tests.support import reference
from tests.support.jobs import always_sharded, read_json, read_steps, train
from tests.support.models import ARCHITECTURES, SPECIAL, write_rows

STEMS, ENDINGS = [*(f"w{index}" for index in range(60)), ".", ","], ["a", "b", "c"]
TAGS = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]
T5 = {"d_model": 24, "d_kv": 8, "d_ff": 37, "num_layers": 2, "num_heads": 3, "decoder_start_token_id": 0}
BART = {"d_model": 24, "max_position_embeddings": 64, "init_std": 0.2, "decoder_start_token_id": 3} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 3, "ffn_dim": 37}.items()
}
PAIRED = {"t5": T5, "umt5": T5, "bart": BART, "mbart": BART, "marian": BART}
ZERO3 = {"deepspeed": always_sharded(3)}


def save_model(path, architecture, dropout=0.0, **changes):
    """An encoder-decoder or a tagger, with a tokenizer that cuts `w1ab` into three pieces."""
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *STEMS, *(f"##{end}" for end in ENDINGS)])}
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="<unk>"))
    core.normalizer = tokenizers.normalizers.BertNormalizer()
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.BertPreTokenizer(), tokenizers.decoders.WordPiece()
    frame = "$A </s>" if "t5" in architecture else "<s> $A </s>"
    core.post_processor = tokenizers.processors.TemplateProcessing(frame, special_tokens=[("<s>", 2), ("</s>", 3)])
    tokens = dict(zip(["pad_token", "unk_token", "bos_token", "eos_token"], SPECIAL, strict=True))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **tokens).save_pretrained(path)
    settings = {"vocab_size": len(vocabulary), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    if architecture in PAIRED:
        auto, settings = transformers.AutoModelForSeq2SeqLM, settings | PAIRED[architecture]
    else:
        auto, settings = transformers.AutoModelForTokenClassification, settings | ARCHITECTURES[architecture]
        settings |= {"initializer_range": 0.1, "id2label": dict(enumerate(TAGS)), "classifier_dropout": dropout}
    config = transformers.AutoConfig.for_model(architecture, **settings | changes)
    for name, value in vars(config).items():
        if ("dropout" in name or "pdrop" in name) and isinstance(value, int | float):
            setattr(config, name, dropout)
    torch.manual_seed(0)
    auto.from_config(config).save_pretrained(path)
    return path


def load(folder):
    is_paired = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if is_paired else transformers.AutoModelForTokenClassification
    return auto.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


def _words(draw, sizes):
    return [draw.choice(STEMS[:60]) + "abc"[: draw.choice([0, 0, 1, 3])] for _ in range(draw.choice(sizes))]


def sentences(count, seed=0, tags=TAGS):
    draw = random.Random(seed)
    rows = [_words(draw, [1, 3, 8, 20]) for _ in range(count)]
    return [{"tokens": words, "ner_tags": draw.choices(tags, k=len(words))} for words in rows]


def pairs(count, seed=0):
    draw = random.Random(seed)
    return [
        {"source": " ".join(_words(draw, [1, 3, 8, 14])), "target": " ".join(_words(draw, [2, 3, 7]))}
        for _ in range(count)
    ]


def word_logits(model, tokenizer, words):
    encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    return model(encoded["input_ids"]).logits[0, [encoded.word_ids().index(word) for word in range(len(words))]]


def mean_loss(model, tokenizer, rows):
    total, weight = 0, 0
    for row in rows:
        if "tokens" in row:
            labels = torch.tensor(list(map(list(model.config.id2label.values()).index, row["ner_tags"])))
            loss = cross_entropy(word_logits(model, tokenizer, row["tokens"]), labels)
        else:
            source, labels = (torch.tensor(tokenizer(row[name])["input_ids"]) for name in ("source", "target"))
            loss = model(input_ids=source[None], labels=labels[None]).loss
        total, weight = total + loss * len(labels), weight + len(labels)
    return total / weight


def job(tmp_path, folder, rows, eval_rows, run="run", **flags):
    """The flags of `train`. 15 rows in windows of 7 leave the third step one example, and other ranks none."""
    if "deepspeed" in flags:
        (tmp_path / "deepspeed.json").write_text(json.dumps(flags["deepspeed"]))
        flags["deepspeed"] = tmp_path / "deepspeed.json"
    return {
        "model_name_or_path": folder,
        "train_file": write_rows(tmp_path / "train.jsonl", rows),
        "validation_file": write_rows(tmp_path / "eval.jsonl", eval_rows),
        "output_dir": tmp_path / run,
        **{"global_batch_size": 7, "max_steps": 4, "shuffle": False} | reference.OPTIMIZERS["sgd"] | flags,
    }


def assert_exact(tmp_path, folder, make, ranks=1, packed=True, resumed_on=None, **flags):
    """Against the reference. `resumed_on` is another layout, which takes over after two steps."""
    rows, eval_rows, run, model = make(15), make(11, seed=1), tmp_path / "run", load(folder)
    if flags.get("lora_r"):  # from adapters that are not zero, so that all have a gradient
        kind = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "TOKEN_CLS"
        head = None if model.config.is_encoder_decoder else ["classifier"]
        config = peft.LoraConfig(task_type=kind, r=flags["lora_r"], target_modules="all-linear", exclude_modules=head)
        model = peft.get_peft_model(model, config)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.01)
        model.save_pretrained(tmp_path / "adapter")
    start = tmp_path / "adapter" if flags.get("lora_r") else folder
    if resumed_on is not None:
        train(ranks, **job(tmp_path, start, rows, eval_rows, **flags | {"max_steps": 2}))
        ranks, flags = 1, resumed_on | {"lora_r": flags.get("lora_r")}
    output = train(ranks, **job(tmp_path, start, rows, eval_rows, **flags))
    with mock.patch.object(reference, "mean_loss", mean_loss):
        expected = reference.train_reference(folder, rows, eval_rows, batch=7, steps=4, optimizer="sgd", model=model)
    steps, results, compiled = read_steps(run), read_json(run / "eval_results.json"), read_json(run / "compile.json")
    assert [line["loss"] for line in steps] == pytest.approx(expected.losses, rel=1e-5)
    assert [line["grad_norm"] for line in steps] == pytest.approx(expected.norms, rel=1e-5)
    assert (results["eval_loss"], results["eval_samples"]) == (pytest.approx(expected.eval_loss, rel=1e-5), 11)
    saved = peft.PeftModel.from_pretrained(load(folder), run) if flags.get("lora_r") else load(run)
    reference.assert_same_weights(saved.state_dict(), expected.weights)
    assert mean_loss(saved, transformers.AutoTokenizer.from_pretrained(run), eval_rows).item() == pytest.approx(
        expected.eval_loss, rel=1e-5
    )
    assert read_json(run / "run.json")["packed"] == packed and "Warning" not in output, output
    assert ("Resuming" in output) == (resumed_on is not None)
    assert (compiled["used"], compiled["graph_breaks"]) == ("compile" in flags, 0), compiled["reasons"]
    return model.eval(), results
