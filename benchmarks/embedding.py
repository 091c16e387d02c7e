"""In-batch negatives on the CPU, in fp32: truestep against sentence-transformers' cached loss, taking turns.

A contender is truestep:off|inductor[:FLAG=VALUE...], or cached, which first searches for its fastest mini-batch, unless
it has :mini_batch_size=N or :mini_batch_num_tokens=N. The pairs are STS-B's, and dropout is off, so that the losses can
be compared. With --scores, both train on its scored pairs.
"""

import argparse
import csv
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import datasets
import sentence_transformers as peer
from embedding_contenders import QUIET, RATE
from jobs import DATA, MINILM
from sentence_transformers.sentence_transformer import evaluation, losses
from training import ratio, take_turns


def read(name):
    with (DATA / "stsb" / name).open(encoding="utf-8", newline="") as file:
        return [{"anchor": first, "positive": second, "score": float(n)} for first, second, n in csv.reader(file)]


def scores(root):
    model, dev = peer.SentenceTransformer(MINILM, device="cpu"), datasets.Dataset.from_list(read("dev.csv"))
    evaluator = evaluation.EmbeddingSimilarityEvaluator(*map(list, (dev[n] for n in dev.column_names)))
    print("Before:", evaluator(model))
    recipe = {"per_device_train_batch_size": 32, "learning_rate": RATE, "num_train_epochs": 1}
    arguments, rows = peer.SentenceTransformerTrainingArguments(root, **recipe, **QUIET), read("train.csv")
    loss = losses.CoSENTLoss(model)
    peer.SentenceTransformerTrainer(model, arguments, datasets.Dataset.from_list(rows), loss=loss).train()
    print("sentence-transformers:", evaluator(model))
    flags = f"--model_name_or_path {MINILM} --task embedding --global_batch_size 32 --learning_rate {RATE} --use_cpu"
    flags += f" --num_train_epochs 1 --train_file {DATA}/stsb/train.csv --validation_file {DATA}/stsb/dev.csv"
    subprocess.run([sys.executable, "-m", "truestep", "train", *flags.split(), f"--output_dir={root}/run"], check=True)
    print("truestep:", json.loads(Path(root, "run/eval_results.json").read_text()))


def speeds(root, options):
    without = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    peer.SentenceTransformer(MINILM, device="cpu", config_kwargs=without).save(f"{root}/model")
    pairs = [{name: row[name] for name in ("anchor", "positive")} for row in read("train.csv")]
    random.Random(0).shuffle(pairs)  # the file is sorted by genre, and so by length
    Path(root, "rows.json").write_text(json.dumps(pairs))
    contenders = take_turns("pairs", options, root, "embedding_contenders.py")
    print("| | Seconds a step | Ratio (range) | Peak GB | Last loss |\n|---|---|---|---|---|")
    for each in contenders:
        seconds, peak, loss = statistics.median(each.seconds), each.report["peak_bytes"] / 1e9, each.report["loss"]
        print(f"| {each.name} | {seconds:.1f} | {ratio(each, contenders[0])} | {peak:.2f} | {loss:.4f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", default=["cached", "truestep:inductor"])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--warm_up", type=int, default=1, help="Untimed steps.")
    parser.add_argument("--scores", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        scores(root) if options.scores else speeds(root, options)


if __name__ == "__main__":
    main()
