"""A saved model holds how it was trained, and `predict` goes by that."""

import json
import shutil
import types

import pytest
import torch
import transformers

from tests.inference.commands import read_rows, run_command, try_command
from tests.support.jobs import read_json, train, try_train
from tests.support.models import write_rows
from truestep.inference.loading import ModelSource
from truestep.tasks.embedding import pooling
from truestep.tasks.trial import set_padding


def test_a_classifier_predicts_from_its_own_columns_and_length(tiny_model, tmp_path):
    rows = [{"title": f"w{n}", "body": "w3 " * 20, "label": n} for n in (1, 2)]
    data, run = write_rows(tmp_path / "a.jsonl", rows), tmp_path / "run"
    flags = {"text_columns": ["title", "body"], "max_seq_length": 9, "max_steps": 1}
    train(model_name_or_path=tiny_model("bert", head=False), train_file=data, output_dir=run, **flags)
    notices = run_command("predict", model_name_or_path=run, input_file=data, output_file=tmp_path / "b.csv")["notices"]
    assert "from 'title', 'body'" in str(notices) and "truncated to 9 tokens" in str(notices)
    alone = write_rows(tmp_path / "c.jsonl", [{"body": "w3"}])
    code, output = try_command("predict", model_name_or_path=run, input_file=alone, output_file=tmp_path / "d.csv")
    assert code == 2 and "was trained on 'title', 'body'" in output


def test_a_journal_knows_a_model_by_its_settings_too(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")

    def digest():
        source = ModelSource("model", str(folder), False, print)
        return source.settings_digest(source.model(None, torch.device("cpu")))

    found = [digest()]
    assert digest() == found[0]
    changes = {"config": "rms_norm_eps", "generation_config": "repetition_penalty", "tokenizer_config": "a_setting"}
    for file, name in changes.items():
        (folder / f"{file}.json").write_text(json.dumps(read_json(folder / f"{file}.json") | {name: 0.5}))
        found.append(digest())
    assert len(set(found)) == 4


def test_a_decoders_config_takes_its_tokenizers_padding():
    configs = transformers.LlamaConfig(pad_token_id=1), transformers.RobertaConfig(pad_token_id=1)
    for config in configs:
        set_padding(config, types.SimpleNamespace(pad_token="<pad>", pad_token_id=5))
    assert [config.pad_token_id for config in configs] == [5, 1]


def test_the_pooling_is_read_at_the_models_revision(monkeypatch):
    revisions = []
    monkeypatch.setattr("truestep.models.loading.load_config", lambda *_: transformers.BertConfig())
    monkeypatch.setattr(pooling, "file_at", lambda name, file, revision: revisions.append(revision))
    pooling.Pooling.of(ModelSource("some/model", "some/model", False, print, "v1").config)
    assert revisions == ["v1"]


def test_an_embedding_models_settings_are_kept_and_honoured(tiny_model, tmp_path):
    library, run = pytest.importorskip("sentence_transformers"), tmp_path / "run"
    start = shutil.copytree(tiny_model("bert", head=False), tmp_path / "start")
    pooling.Pooling().write(start, 24)
    (start / "sentence_bert_config.json").write_text('{"max_seq_length": 16, "do_lower_case": true}')
    settings = {"prompts": {"query": "w9 "}, "default_prompt_name": "query", "truncate_dim": 8}
    data = write_rows(tmp_path / "a.jsonl", [{"query": f"W{n}", "positive": f"w{n} w3"} for n in (1, 2)])
    job = {"model_name_or_path": start, "train_file": data, "output_dir": run, "max_steps": 1, "save_steps": 1}

    (start / "config_sentence_transformers.json").write_text(json.dumps(settings | {"similarity_fn_name": "dot"}))
    code, output = try_train(**job)
    assert code == 2 and "compares vectors by dot" in output
    (start / "config_sentence_transformers.json").write_text(json.dumps(settings))
    train(**job)
    assert read_json(run / "config_sentence_transformers.json") == settings
    run_command(
        "predict", model_name_or_path=run, input_file=data, text_columns="query", output_file=tmp_path / "b.jsonl"
    )
    theirs = library.SentenceTransformer(str(run), device="cpu").encode(["W1", "W2"], convert_to_tensor=True)
    torch.testing.assert_close(torch.tensor([row["embedding"] for row in read_rows(tmp_path / "b.jsonl")]), theirs)
    (start / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    code, output = try_train(**job | {"max_steps": 2})
    assert code == 2 and "the pooling was" in output
