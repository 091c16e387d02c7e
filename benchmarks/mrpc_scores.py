"""Hugging Face Trainer's dev scores on MRPC, from the recipe that docs/benchmarks.md gives truestep."""

import argparse
import csv
import os
import tempfile
from pathlib import Path

import transformers
from sklearn.metrics import accuracy_score, f1_score

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MRPC = Path(os.environ.get("TRUESTEP_SHARED", "../shared")) / "data" / "mrpc"


def read(name, tokenizer):
    with (MRPC / name).open(encoding="utf-8-sig", newline="") as file:
        return [
            {
                **tokenizer(row["#1 String"], row["#2 String"], truncation=True, max_length=128),
                "label": int(row["Quality"]),
            }
            for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        ]


def scores(prediction):
    predicted = prediction.predictions.argmax(-1)
    return {
        "accuracy": accuracy_score(prediction.label_ids, predicted),
        "f1": f1_score(prediction.label_ids, predicted),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=42)
    seed = parser.parse_args().seed
    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            transformers.AutoModelForSequenceClassification.from_pretrained(MODEL),
            transformers.TrainingArguments(
                folder,
                per_device_train_batch_size=16,
                learning_rate=5e-5,
                num_train_epochs=3,
                seed=seed,
                save_strategy="no",
                disable_tqdm=True,
                report_to="none",
            ),
            train_dataset=read("train.tsv", tokenizer),
            eval_dataset=read("dev.tsv", tokenizer),
            processing_class=tokenizer,
            compute_metrics=scores,
        )
        trainer.train()
        print(trainer.evaluate())


if __name__ == "__main__":
    main()
