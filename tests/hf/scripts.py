"""Training scripts, each of which runs with transformers' Trainer or with truestep's."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional

import truestep.hf
from tests.support.models import ARCHITECTURES, make_tokenizer
from tests.support.ranks import ON_CUDA
from truestep.hf.internals import building_whole_models

EXAMPLES, EVALUATED, BATCH = 21, 7, 8  # an epoch's last step is short
ZERO_3 = {"zero_optimization": {"stage": 3}, "train_batch_size": "auto", "gradient_clipping": "auto"}
LAYOUTS = {"ddp": {}, "zero3": {"deepspeed": ZERO_3}, "fsdp": {"fsdp": True}}
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0])
_SEQ2SEQ = {"d_model": 24, "decoder_start_token_id": 2}
_CONFIGS = ARCHITECTURES | {
    "t5": _SEQ2SEQ | {"d_kv": 8, "d_ff": 37, "num_layers": 2, "num_heads": 3},
    "vit": ARCHITECTURES["bert"] | {"image_size": 8, "patch_size": 4},
    "whisper": _SEQ2SEQ
    | {"num_mel_bins": 6, "max_source_positions": 10, "begin_suppress_tokens": None, "init_std": 0.1}
    | {
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in [("layers", 2), ("attention_heads", 3), ("ffn_dim", 37)]
    },
}


@dataclass
class Script:
    model: Any
    rows: Any
    collator: Any = None
    more: dict = field(default_factory=dict)  # for the Trainer
    arguments: dict = field(default_factory=dict)
    overrides: dict = field(default_factory=dict)  # methods of a subclass
    evaluates_at_once: bool = False  # its evaluation depends on the batch in transformers too


def tiny(auto, architecture, folder, **changes):
    """Through a folder, as a script loads it: under ZeRO-3 that is straight into shards."""
    kind, path = getattr(transformers, f"AutoModelFor{auto}"), Path(folder, f"{auto}-{architecture}-{changes}")
    if not path.exists():
        ids = {"vocab_size": 97, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "initializer_range": 0.1}
        config = transformers.AutoConfig.for_model(architecture, **ids | _CONFIGS[architecture] | changes)
        for name, value in vars(config).items():
            if ("dropout" in name or "pdrop" in name) and isinstance(value, int | float):
                setattr(config, name, 0.0)
        torch.manual_seed(0)
        kind.from_config(config).save_pretrained(path)
    return kind.from_pretrained(path)


def tokens(draw):
    return [draw.randrange(4, 96) for _ in range(draw.choice([4, 6, 9, 15, 22]))]


def rows_of(make):
    draw = random.Random(0)
    return [make(draw, tokens(draw)) for _ in range(EXAMPLES + EVALUATED)]


def labelled_texts():
    def row(draw, ids):
        return {"input_ids": ids, "token_type_ids": [int(i > 2) for i in range(len(ids))], "label": draw.randrange(3)}

    return rows_of(row)


def tagged(draw, ids):
    return {"input_ids": ids, "labels": [-100, 1, *(draw.choice([-100, 0, 1, 2]) for _ in ids[2:])]}


def completions():
    return rows_of(lambda draw, ids: {"input_ids": ids, "labels": [-100] * (n := draw.randrange(len(ids))) + ids[n:]})


def padding(kind="WithPadding", **options):
    tokenizer = make_tokenizer(token_types=True)
    tokenizer.mask_token = "w92"
    return getattr(transformers, f"DataCollator{kind}")(tokenizer, **options)


def sequences(folder, architecture="bert", **more):
    rows = [row | {"note": "unused"} for row in labelled_texts()]
    if architecture != "bert":
        rows = [{name: row[name] for name in ("input_ids", "label")} for row in rows]
    model = tiny("SequenceClassification", architecture, folder, num_labels=3)
    return Script(model, datasets.Dataset.from_list(rows), more={"processing_class": make_tokenizer()}, **more)


def words(folder, **more):
    model = tiny("TokenClassification", "bert", folder, num_labels=3)
    return Script(model, rows_of(tagged), padding("ForTokenClassification"), **more)


def answers(folder):
    """The softmax is over the padding too, so the loss depends on the whole step's longest row."""
    rows = rows_of(
        lambda draw, ids: {"input_ids": ids, "start_positions": 1, "end_positions": draw.randrange(len(ids))}
    )
    return Script(tiny("QuestionAnswering", "bert", folder), rows, padding(), evaluates_at_once=True)


def choices(folder):
    def row(draw, ids):
        options = [ids, tokens(draw), tokens(draw)]
        return {
            "input_ids": options,
            "attention_mask": [[1] * len(each) for each in options],
            "label": draw.randrange(3),
        }

    return Script(tiny("MultipleChoice", "bert", folder), rows_of(row), padding("ForMultipleChoice"))


def causal(folder, architecture="llama", **more):
    return Script(tiny("CausalLM", architecture, folder), completions(), padding("ForSeq2Seq"), **more)


class Masking:
    """Notes its draws in a file, from which transformers' Trainer gets the same."""

    def __init__(self, folder):
        self.draw, self.notes, self.replays = padding("ForLanguageModeling", mlm_probability=0.3), Path(folder), False

    def __call__(self, examples):
        note = self.notes / f"{hash(tuple(tuple(each['input_ids']) for each in examples))}.pt"
        if self.replays:
            return torch.load(note)
        batch = dict(self.draw(examples))
        if not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1:
            torch.save(batch, note)
        return batch


def masked(folder):
    rows = rows_of(lambda draw, ids: {"input_ids": ids})
    return Script(tiny("MaskedLM", "bert", folder), rows, Masking(folder), evaluates_at_once=True)


def t5(folder):
    model, rows = tiny("Seq2SeqLM", "t5", folder), rows_of(lambda draw, ids: {"input_ids": ids, "labels": tokens(draw)})
    generating = {"predict_with_generate": True, "generation_max_length": 6, "generation_num_beams": 2}
    return Script(model, rows, padding("ForSeq2Seq", model=model), arguments=generating)


def images(folder):
    pixels = torch.randn(EXAMPLES + EVALUATED, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    rows = [{"pixel_values": image, "labels": index % 3} for index, image in enumerate(pixels)]
    return Script(tiny("ImageClassification", "vit", folder, num_labels=3), rows)


def whisper(folder):
    def collate(examples):
        labels = [torch.tensor(each["labels"]) for each in examples]
        padded = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
        return {"input_features": torch.stack([each["input_features"] for each in examples]), "labels": padded}

    sounds = iter(torch.randn(EXAMPLES + EVALUATED, 6, 20, generator=torch.Generator().manual_seed(0)))
    rows = rows_of(lambda draw, ids: {"input_features": next(sounds), "labels": ids})
    with building_whole_models():  # as if loaded before the arguments: transformers cannot build it in shards
        return Script(tiny("SpeechSeq2Seq", "whisper", folder), rows, collate)


def lora(folder):
    script = causal(folder)
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj", "down_proj"])
    script.model = peft.get_peft_model(script.model, config)
    return script


def weighted_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    labels = inputs.pop("labels")
    outputs = model(**inputs)
    criterion = torch.nn.CrossEntropyLoss(CLASS_WEIGHTS.to(labels.device))
    loss = criterion(outputs.logits.view(-1, 3), labels.view(-1))
    return (loss, outputs) if return_outputs else loss


def weighted_by_hand(outputs, labels, num_items_in_batch=None):
    logits, labels = outputs.logits[labels != -100], labels[labels != -100]
    weights = CLASS_WEIGHTS.to(labels.device)[labels]
    return -(logits.log_softmax(-1).gather(1, labels[:, None])[:, 0] * weights).sum() / weights.sum()


def focal_loss(outputs, labels, num_items_in_batch=None):
    losses = functional.cross_entropy(outputs.logits, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def with_loss(script, function):
    script.more["compute_loss_func"] = function
    return script


SCRIPTS = {
    "sequences": sequences,
    "words": words,
    "answers": answers,
    "choices": choices,
    "causal": causal,
    "masked": masked,
    "t5": t5,
    "images": images,
    "whisper": whisper,
    "lora": lora,
    "class weights": lambda folder: sequences(folder, overrides={"compute_loss": weighted_loss}),
    "class weights by hand": lambda folder: with_loss(words(folder), weighted_by_hand),
    "focal": lambda folder: with_loss(sequences(folder), focal_loss),
}


def build(library, make, folder, output, callbacks=None, **arguments):
    """One process of transformers' takes a step in one batch. The arguments come first, as in a script."""
    if "deepspeed" in arguments:  # or loading a model would first build an operation of DeepSpeed's, for minutes
        from truestep.engines.zero.startup import prepare_deepspeed

        prepare_deepspeed()
    is_ours = library == "truestep"
    usual = {
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": 3,
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 0,
        "num_train_epochs": 2,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": not ON_CUDA,
    }
    args = transformers.Seq2SeqTrainingArguments(str(output), **usual | arguments)
    script = make(folder)
    vars(args).update(script.arguments)
    if script.evaluates_at_once or not is_ours:
        args.per_device_eval_batch_size = EVALUATED
    if isinstance(script.collator, Masking):
        script.collator.replays = not is_ours
    base = getattr(truestep.hf if is_ours else transformers, "Seq2SeqTrainer" if script.arguments else "Trainer")
    take = (
        script.rows.select if isinstance(script.rows, datasets.Dataset) else lambda rows: [script.rows[r] for r in rows]
    )
    train, test = take(range(EXAMPLES)), take(range(EXAMPLES, EXAMPLES + EVALUATED))
    kind = type("Own", (base,), script.overrides)
    return kind(script.model, args, script.collator, train, test, callbacks=callbacks, **script.more), script


def outcome(trainer, script):
    """Of a trained Trainer: on the chief, the saved weights, the logged figures and the predictions."""
    trainer.args.per_device_eval_batch_size = EVALUATED if script.evaluates_at_once else 3
    predicted = trainer.predict(trainer.eval_dataset)
    trainer.save_model()
    if not trainer.is_world_process_zero():
        return None
    weights = load_file(next(Path(trainer.args.output_dir).glob("*model.safetensors")))
    names = ("loss", "grad_norm", "learning_rate", "eval_loss", "train_loss", "epoch", "step")
    history = [{name: float(line[name]) for name in names if name in line} for line in trainer.state.log_history]
    return {"weights": weights, "history": history, "predictions": predicted.predictions, "labels": predicted.label_ids}


def run(library, name, folder, output, **arguments):
    trainer, script = build(library, SCRIPTS.get(name, name), folder, output, **arguments)
    trainer.train()
    return outcome(trainer, script)


def assert_same(found, expected, case=""):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5, msg=lambda message: f"{case}: {message}")


def is_packed(output):
    return json.loads(Path(output, "run.json").read_text())["packed"]


def make_models(folder):
    """Before several ranks would write them at once."""
    sequences(folder), causal(folder), t5(folder)
