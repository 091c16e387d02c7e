"""Hugging Face Trainer's dev scores on GoEmotions, from the recipe that docs/multi-label.md gives truestep."""

import argparse
import tempfile

import peft
import transformers
from jobs import DATA, MINILM
from sklearn.metrics import f1_score

LABELS = 28


def goemotions(name, tokenizer):
    rows = []
    for line in (DATA / "goemotions" / name).read_text(encoding="utf-8").rstrip("\n").split("\n"):
        text, labels, _ = line.split("\t")
        marked = [float(str(label) in labels.split(",")) for label in range(LABELS)]
        rows.append({**tokenizer(text, truncation=True, max_length=128), "labels": marked})
    return rows


def scores(prediction):
    true, predicted = prediction.label_ids > 0.5, prediction.predictions > 0
    return {f"f1_{mean}": f1_score(true, predicted, average=mean, zero_division=0) for mean in ("micro", "macro")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--max_steps", type=int, default=300)
    options = parser.parse_args()
    transformers.set_seed(options.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MINILM, num_labels=LABELS, problem_type="multi_label_classification"
    )
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=0.01, target_modules=["pooler.dense"])
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=16,
            per_device_eval_batch_size=64,
            learning_rate=0.1,
            max_steps=options.max_steps,
            seed=options.seed,
            save_strategy="no",
            disable_tqdm=True,
            logging_steps=50,
            report_to="none",
        )
        trainer = transformers.Trainer(
            peft.get_peft_model(model, adapters),
            arguments,
            train_dataset=goemotions("train.tsv", tokenizer),
            eval_dataset=sorted(goemotions("dev.tsv", tokenizer), key=lambda row: len(row["input_ids"])),
            processing_class=tokenizer,
            compute_metrics=scores,
        )
        trainer.train()
        print(trainer.evaluate())


if __name__ == "__main__":
    main()
