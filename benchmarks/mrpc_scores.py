"""Hugging Face Trainer's dev scores on MRPC, from the recipe that docs/benchmarks.md gives truestep."""

import argparse
import tempfile

import transformers
from jobs import MINILM, mrpc
from sklearn.metrics import accuracy_score, f1_score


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
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            transformers.AutoModelForSequenceClassification.from_pretrained(MINILM),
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
            train_dataset=mrpc("train.tsv", tokenizer),
            eval_dataset=mrpc("dev.tsv", tokenizer),
            processing_class=tokenizer,
            compute_metrics=scores,
        )
        trainer.train()
        print(trainer.evaluate())


if __name__ == "__main__":
    main()
