"""A script for transformers' Trainer, with one import changed: it classifies the `text` of JSON lines by `label`.

python examples/trainer_script.py --model_name_or_path bert-base-cased --train_file rows.jsonl --output_dir out
"""

from dataclasses import dataclass

import datasets
from transformers import AutoModelForSequenceClassification, AutoTokenizer, HfArgumentParser, TrainingArguments

from truestep.hf import Trainer  # was: from transformers import Trainer


@dataclass
class Inputs:
    model_name_or_path: str
    train_file: str


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def main():
    inputs, args = HfArgumentParser((Inputs, TrainingArguments)).parse_args_into_dataclasses()
    tokenizer = AutoTokenizer.from_pretrained(inputs.model_name_or_path)
    rows = datasets.Dataset.from_json(inputs.train_file).class_encode_column("label")
    rows = rows.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True)
    splits, names = rows.train_test_split(0.2, seed=args.seed), rows.features["label"].names
    model = AutoModelForSequenceClassification.from_pretrained(
        inputs.model_name_or_path, id2label=dict(enumerate(names))
    )

    trainer = Trainer(
        model,
        args,
        train_dataset=splits["train"],
        eval_dataset=splits["test"],
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    results = {"train": trainer.train(args.resume_from_checkpoint).metrics, "eval": trainer.evaluate()}
    trainer.save_model()
    trainer.save_state()
    for split, metrics in results.items():
        trainer.log_metrics(split, metrics)
        trainer.save_metrics(split, metrics)
    if args.push_to_hub:
        trainer.push_to_hub(tasks="text-classification")
    else:
        trainer.create_model_card(tasks="text-classification")


if __name__ == "__main__":
    main()
