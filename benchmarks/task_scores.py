"""Hugging Face Trainer's dev scores, from the recipes that docs/tagging.md and docs/seq2seq.md give truestep."""

import argparse
import tempfile

import numpy as np
import sacrebleu
import transformers
from jobs import MINILM, T5, TAGS, papers, scitldr, wnut17
from rouge_score.rouge_scorer import RougeScorer
from seqeval.metrics import f1_score

PAPERS = 100  # of the dev file


def tagging(arguments):
    def scores(prediction):
        rows = list(zip(prediction.label_ids, prediction.predictions.argmax(-1), strict=True))
        true = [[TAGS[tag] for tag in labels[labels != -100]] for labels, _ in rows]
        return {"f1": f1_score(true, [[TAGS[tag] for tag in found[labels != -100]] for labels, found in rows])}

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    return transformers.Trainer(
        transformers.AutoModelForTokenClassification.from_pretrained(MINILM, num_labels=len(TAGS)),
        transformers.TrainingArguments(**arguments, per_device_train_batch_size=16, num_train_epochs=1),
        transformers.DataCollatorForTokenClassification(tokenizer),
        wnut17("train.conll", tokenizer),
        wnut17("dev.conll", tokenizer),
        compute_metrics=scores,
    )


def summaries(arguments):
    def scores(prediction):
        texts = tokenizer.batch_decode(prediction.predictions.clip(min=0), skip_special_tokens=True)
        references = [row["target"] for row in papers("dev.jsonl")[:PAPERS]]
        scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
        best = list(map(scorer.score_multi, references, texts))
        streams = [[own[n] if n < len(own) else None for own in references] for n in range(max(map(len, references)))]
        rouge = {name: 100 * np.mean([row[name].fmeasure for row in best]) for name in best[0]}
        return rouge | {"bleu": sacrebleu.corpus_bleu(texts, streams).score}

    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    arguments |= {"predict_with_generate": True, "generation_max_length": 64}
    return transformers.Seq2SeqTrainer(
        transformers.AutoModelForSeq2SeqLM.from_pretrained(T5),
        transformers.Seq2SeqTrainingArguments(**arguments, per_device_train_batch_size=8, num_train_epochs=1),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        scitldr("train.jsonl", tokenizer)[:240],
        scitldr("dev.jsonl", tokenizer)[:PAPERS],
        compute_metrics=scores,
    )


def main():
    recipes = {"wnut17": tagging, "scitldr": summaries}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=recipes)
    parser.add_argument("--seed", type=int, default=42)
    options = parser.parse_args()
    transformers.set_seed(options.seed)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
        trainer = recipes[options.data]({"output_dir": folder, "learning_rate": 3e-4, "seed": options.seed} | quiet)
        trainer.train()
        print(trainer.evaluate())


if __name__ == "__main__":
    main()
