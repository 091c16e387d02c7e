"""Embedding models, against sentence-transformers' own pooling and losses on whole batches."""

import csv
import json
import random
import shutil

import pytest
import scipy.stats
import torch
import transformers

from tests.support.jobs import always_sharded, flags, read_json, read_steps, train, try_train
from tests.support.models import WORDS, write_rows
from tests.support.ranks import run_ranks
from tests.support.reference import OPTIMIZERS, assert_same_weights
from tests.tools.test_verify import verified
from truestep.cli.main import main

BATCH, STEPS = 6, 3  # of 13 rows, so the last step has one
RECIPE = OPTIMIZERS["sgd"] | {"global_batch_size": BATCH, "max_steps": STEPS, "shuffle": False, "learning_rate": 0.01}


def make_rows(names, count=13, seed=0):
    draw = random.Random(seed)
    rows = [{name: " ".join(draw.choices(WORDS, k=draw.choice([2, 5, 12]))) for name in names} for _ in range(count)]
    return [row | {"score": draw.choice([0, 1.5, 4, 5])} for row in rows] if "sentence1" in names else rows


TRIPLETS, SCORED = make_rows(["anchor", "positive", "negative"]), make_rows(["sentence1", "sentence2"])


def library():
    return pytest.importorskip("sentence_transformers")  # which a GPU image may lack


def their_run(folder, rows):
    model = library().SentenceTransformer(str(folder), device="cpu")
    losses = library().sentence_transformer.losses
    criterion = (losses.CoSENTLoss if "score" in rows[0] else losses.MultipleNegativesRankingLoss)(model)
    optimizer, found = torch.optim.SGD(model.parameters(), RECIPE["learning_rate"]), []

    def loss_of(rows):
        texts = [model.preprocess([row[name] for row in rows]) for name in rows[0] if name != "score"]
        return criterion(texts, torch.tensor([row.get("score", 0.0) for row in rows]))

    for step in range(STEPS):
        found.append(loss := loss_of(rows[step * BATCH :][:BATCH]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, [loss.item() for loss in found], loss_of(rows).item()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "rows", "ranks", "layout"),
    [
        ("bert", TRIPLETS, 1, {"micro_batch_tokens": 30, "compile": "aot_eager"}),
        ("bert", SCORED, 2, {"per_device_train_batch_size": 1}),
        ("mpnet", TRIPLETS, 2, {"engine": "fsdp", "per_device_train_batch_size": 2}),
        ("llama", SCORED, 2, {"zero_stage": 2, "packing": False}),
        (
            "bert",
            TRIPLETS,
            2,
            {"deepspeed": always_sharded(3), "gradient_checkpointing": True, "micro_batch_tokens": 20},
        ),
    ],
    ids=["one process", "ddp", "fsdp", "zero2", "zero3"],
)
def test_the_steps_are_those_of_whole_batches(tmp_path, tiny_model, architecture, rows, ranks, layout):
    start, run, data = tiny_model(architecture, head=False), tmp_path / "run", write_rows(tmp_path / "rows.jsonl", rows)
    files = {"train_file": data, "validation_file": data, "output_dir": run}
    train(ranks, **RECIPE, **files, **layout, model_name_or_path=start, task="embedding")
    model, losses, eval_loss = their_run(start, rows)
    assert [step["loss"] for step in read_steps(run)] == pytest.approx(losses, rel=1e-5, abs=1e-6)
    assert_same_weights(transformers.AutoModel.from_pretrained(run).state_dict(), model[0].auto_model.state_dict())
    results = read_json(run / "eval_results.json")
    first, *others = (
        model.encode([row[name] for row in rows], convert_to_tensor=True) for name in rows[0] if name != "score"
    )
    similarities = model.similarity(first, torch.cat(others))
    if rows is SCORED:
        expected = {"spearman": scipy.stats.spearmanr(similarities.diag(), [row["score"] for row in rows]).statistic}
    else:
        places = similarities.argsort(1, descending=True).argsort(1).diag() + 1.0
        expected = {"mrr": (1 / places).mean().item(), "recall_at_10": (places <= 10).float().mean().item()}
    expected["loss"] = eval_loss
    assert {name: results[f"eval_{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)


def predicted(folder, model, texts):
    files = {"input_file": write_rows(folder / "texts.jsonl", [{"text": text} for text in texts])}
    files["output_file"] = folder / f"{model.name}.jsonl"
    assert run_ranks(1, main, ["predict", *flags(**files, model_name_or_path=model, compile="off")]) == [0]
    return torch.tensor([json.loads(line)["embedding"] for line in files["output_file"].read_text().splitlines()])


@pytest.mark.parametrize(
    ("modes", "lora_r"),
    [(["cls"], 0), (["max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"], 2), (["mean", "cls"], 0)],
    ids=str,
)
def test_the_pooling_is_the_models_own_and_both_libraries_give_the_same_vectors(tmp_path, tiny_model, modes, lora_r):
    parts, start, run = library().sentence_transformer.modules, tmp_path / "start", tmp_path / "run"
    modules = [parts.Transformer(str(tiny_model("bert", head=False))), parts.Pooling(24, modes), parts.Normalize()]
    library().SentenceTransformer(modules=modules, device="cpu").save(str(start), create_model_card=False)
    data = write_rows(tmp_path / "rows.jsonl", TRIPLETS)
    train(**RECIPE, train_file=data, model_name_or_path=start, output_dir=run, lora_r=lora_r, max_seq_length=10)
    assert main(["export", str(run), "--output_dir", str(tmp_path / "exported"), *["--merge"] * bool(lora_r)]) == 0
    texts, vectors = [row["anchor"] for row in TRIPLETS], {}
    for folder in (start, run, tmp_path / "exported"):
        vectors[folder] = library().SentenceTransformer(str(folder), device="cpu").encode(texts, convert_to_tensor=True)
        torch.testing.assert_close(predicted(tmp_path, folder, texts), vectors[folder], rtol=1e-5, atol=1e-5)
    assert vectors[run].shape[1] == 24 * len(modes) and not torch.allclose(vectors[run], vectors[start], atol=1e-4)


def test_a_model_keeps_its_own_limit_on_a_texts_length(tmp_path, tiny_model):
    parts, start, run = library().sentence_transformer.modules, tmp_path / "start", tmp_path / "run"
    modules = [parts.Transformer(str(tiny_model("bert", head=False))), parts.Pooling(24)]
    library().SentenceTransformer(modules=modules, device="cpu").save(str(start), create_model_card=False)
    (start / "sentence_bert_config.json").write_text('{"max_seq_length": 6}')  # below its tokenizer's, as in MiniLM
    data = write_rows(tmp_path / "rows.jsonl", TRIPLETS)
    train(train_file=data, model_name_or_path=start, output_dir=run, learning_rate=1e-12, max_steps=1)
    long = [" ".join(f"w{number}" for number in range(30))]
    before, after = (library().SentenceTransformer(str(each), device="cpu").encode(long) for each in (start, run))
    assert after == pytest.approx(before, abs=1e-6)


def test_verify_agrees_and_a_run_resumes_on_another_layout(tmp_path, tiny_model):
    job = {
        "model_name_or_path": tiny_model("bert", head=False),
        "train_file": write_rows(tmp_path / "a.jsonl", TRIPLETS),
    }
    (scratch := tmp_path / "verified").mkdir()
    assert verified(scratch, **job, global_batch_size=BATCH, micro_batch_tokens=30) == ([], None)
    train(**job, **RECIPE, output_dir=tmp_path / "whole", save_steps=1)
    shutil.copytree(tmp_path / "whole/checkpoint-1", tmp_path / "moved/checkpoint-1")
    train(2, **job, **RECIPE, output_dir=tmp_path / "moved", zero_stage=1)
    assert_same_weights(
        *(transformers.AutoModel.from_pretrained(tmp_path / name).state_dict() for name in ("moved", "whole"))
    )
    code, output = try_train(**job, **RECIPE, output_dir=tmp_path / "moved", similarity_scale=5)
    assert code == 2 and "similarity_scale was 20.0" in output


def as_csv(path, rows, header, **options):
    with path.open("w", newline="") as file:
        csv.writer(file, **options).writerows([*filter(None, [header]), *rows])
    return path


def test_each_spelling_of_the_rows_trains_alike(tmp_path, tiny_model):
    listed = [{"query": row["anchor"], "pos": [row["positive"]], "neg": [row["negative"]]} for row in TRIPLETS]
    cells, scored = ([list(row.values()) for row in rows] for rows in (TRIPLETS, SCORED))
    commas = [[*texts, str(score).replace(".", ",")] for *texts, score in scored]
    groups = [
        [
            write_rows(tmp_path / "a.jsonl", TRIPLETS),
            write_rows(tmp_path / "b.jsonl", listed),
            as_csv(tmp_path / "c.csv", cells, ["Anchor", "Positive", "Negative 1"]),
        ],
        [
            write_rows(tmp_path / "d.jsonl", SCORED),
            as_csv(tmp_path / "e.csv", scored, None),
            as_csv(tmp_path / "f.csv", commas, list(SCORED[0]), delimiter=";"),
        ],
    ]
    for task, files in zip((None, "embedding"), groups, strict=True):
        for file in files:
            train(
                **RECIPE,
                model_name_or_path=tiny_model("bert", head=False),
                train_file=file,
                task=task,
                output_dir=tmp_path / file.stem,
            )
        assert len({tuple(step["loss"] for step in read_steps(tmp_path / file.stem)) for file in files}) == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*TRIPLETS[:2], TRIPLETS[2] | {"positive": " "}], "'positive' is empty"),
        ([*SCORED[:2], SCORED[2] | {"score": "high"}], "'score' holds 'high'. Give a number"),
        ([{"a": "w1 w2", "b": "w3 w4", "c": "w5 w6"}], "are the texts? Give --text_columns"),
    ],
)
def test_bad_rows_are_refused(tmp_path, tiny_model, rows, message):
    files = {"train_file": write_rows(tmp_path / "rows.jsonl", rows), "output_dir": tmp_path / "run"}
    code, output = try_train(**files, model_name_or_path=tiny_model("bert", head=False), task="embedding")
    assert code == 2 and message in output
