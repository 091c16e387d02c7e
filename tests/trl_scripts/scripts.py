"""Training scripts, each of which runs with TRL's trainer or with truestep's."""

import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from safetensors.torch import load_file

import truestep.trl
from tests.support.models import WORDS, make_tokenizer, save_tiny_model
from tests.support.ranks import ON_CUDA
from truestep.engines.choose import prepare_for_others

ROWS, EVALUATED, BATCH = 14, 5, 8  # an epoch's last step is short
TEMPLATE = (
    "{% for m in messages %}{{ {'system': 'w89', 'user': 'w90', 'assistant': 'w91'}[m.role] }} "
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }} </s> {% endgeneration %}"
    "{% else %}{{ m.content }} </s> {% endif %}{% endfor %}{% if add_generation_prompt %}w91 {% endif %}"
)
OPENING = " ".join(WORDS[:40])  # long enough to be computed once
STOCK_ZERO_3 = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}} | dict.fromkeys(
    ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
)
HALVES = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
LAYOUTS = {"ddp": HALVES, "zero3": HALVES | {"deepspeed": STOCK_ZERO_3}, "fsdp": HALVES | {"fsdp": True}}
ACCUMULATING = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
TIMES = ("runtime", "per_second", "total_flos", "step_time")


def save_models(folder):
    for name, changes in {"llama": {}, "other": {"initializer_range": 0.11}, "mixtral": {}}.items():
        path = save_tiny_model(Path(folder, name), name.replace("other", "llama"), **changes)
        (tokenizer := make_tokenizer()).chat_template = TEMPLATE
        tokenizer.save_pretrained(path)
    return Path(folder)


def words(draw):
    return " ".join(draw.choices(WORDS[:88], k=draw.choice([1, 3, 8, 17])))


def turn(role, content):
    return {"role": role, "content": content}


def prompt(draw):
    return f"{OPENING} {words(draw)} " if draw.random() < 0.7 else f"{words(draw)} "


def asked(draw):
    return [turn("system", OPENING), turn("user", words(draw))]


def answer(draw):
    return [turn("assistant", words(draw))]


def text(draw):
    return {"text": prompt(draw) + words(draw)}


def completion(draw):
    return {"prompt": prompt(draw), "completion": words(draw)}


def conversation(draw):
    return {"messages": [*asked(draw), *answer(draw), turn("user", words(draw)), *answer(draw)]}


def pair(draw):
    return {"prompt": prompt(draw), "chosen": f"w1 {words(draw)}", "rejected": f"w2 {words(draw)}"}


def implicit_pair(draw):
    start = asked(draw)
    return {name: [*start, turn("assistant", f"w{n} {words(draw)}")] for n, name in enumerate(("chosen", "rejected"))}


def lora():
    return peft.LoraConfig(r=2, lora_alpha=16, target_modules="all-linear")


def loaded(folder, name="llama"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / name)


def with_trained_adapter(folder):
    model = loaded(folder)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return {"model": peft.get_peft_model(model, config)}


def likeliest(prediction):
    is_labelled = prediction.label_ids[:, 1:] != -100
    return {
        "hits": float((prediction.predictions[:, :-1].argmax(-1) == prediction.label_ids[:, 1:])[is_labelled].sum())
    }


def doubled(self, *args, **kwargs):
    result = trl.RewardTrainer.compute_loss(self, *args, **kwargs)
    return (2 * result[0], result[1]) if isinstance(result, tuple) else 2 * result


@dataclass
class Script:
    trainer: str
    row: Any
    config: dict = field(default_factory=dict)
    more: Any = lambda folder: {}  # the trainer's other arguments
    streams: bool = False
    overrides: dict = field(default_factory=dict)  # methods of a subclass


EVERY_LOSS = [
    "sigmoid", "sft", "hinge", "ipo", "sigmoid_norm", "robust", "exo_pair", "udpo", "nca_pair", "bco_pair",
    "sppo_hard", "apo_zero", "apo_down", "discopop",
]  # fmt: skip
WEIGHTS = [0.01 if name in ("ipo", "sppo_hard") else 0.2 + number / 20 for number, name in enumerate(EVERY_LOSS)]


def prompt_tuning():
    torch.manual_seed(0)
    return peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)


def changed_in_memory(folder):
    (model := loaded(folder, "llama")).model.norm.weight.data *= 2
    return {"model": model}


SCRIPTS = {
    "sft": Script("SFT", text, {"max_length": 50}),
    "sft, lora": Script("SFT", completion, more=lambda _: {"peft_config": lora(), "compute_metrics": likeliest}),
    "sft, assistant": Script("SFT", conversation, {"assistant_only_loss": True, "label_smoothing_factor": 0.1}),
    "sft, packing": Script("SFT", completion, {"packing": True, "max_length": 64}),
    "sft, formatted stream": Script(
        "SFT", lambda draw: {"line": words(draw)}, {"max_steps": 3},
        lambda _: {"formatting_func": lambda row: f"w7 {row['line']}"}, streams=True,
    ),
    "sft, experts": Script("SFT", text, {"router_aux_loss_coef": 0.5}, lambda at: {"model": str(at / "mixtral")}),
    "sft, dft": Script("SFT", completion, {"loss_type": "dft"}),
    "sft, prompt tuning": Script("SFT", completion, more=lambda _: {"peft_config": prompt_tuning()}),
    "dpo": Script("DPO", pair, {"max_length": 55}),
    "dpo, precomputed": Script("DPO", pair, {"precompute_ref_log_probs": True}, changed_in_memory),
    "dpo, lora": Script("DPO", implicit_pair, more=lambda _: {"peft_config": lora()}),
    "dpo, every loss": Script(
        "DPO",
        pair,
        {"loss_type": EVERY_LOSS, "loss_weights": WEIGHTS, "label_smoothing": 0.1, "beta": 0.3, "discopop_tau": 0.2},
        lambda folder: {"ref_model": loaded(folder, "other")},
    ),
    "dpo, adapter": Script("DPO", pair, more=with_trained_adapter),
    "dpo, stream": Script("DPO", pair, {"max_steps": 3}, streams=True),
    "reward": Script(
        "Reward", lambda draw: pair(draw) | {"margin": draw.random()}, {"center_rewards_coefficient": 0.1}
    ),
    "reward, lora": Script(
        "Reward", implicit_pair, more=lambda _: {"peft_config": peft.LoraConfig(r=2, task_type="SEQ_CLS")}
    ),
    "reward, own loss": Script("Reward", pair, overrides={"compute_loss": doubled}),
    "kto": Script(
        "KTO", lambda draw: completion(draw) | {"label": draw.random() < 0.6},
        {"undesirable_weight": 1.5, "max_length": 60}
    ),
    "kto, lora": Script(
        "KTO",
        lambda draw: {"prompt": asked(draw), "completion": answer(draw), "label": draw.random() < 0.5},
        {"loss_type": "apo_zero_unpaired"},
        lambda _: {"peft_config": lora()},
    ),
}  # fmt: skip


def rows_of(row, count, seed):
    draw = random.Random(seed)
    return datasets.Dataset.from_list([row(draw) for _ in range(count)])


def build(library, script, folder, output, more=None, **arguments):
    """One process of TRL's takes a step in one batch. The arguments come first, as in a script."""
    datasets.disable_progress_bars()
    prepare_for_others()  # as importing truestep.trl does on a rank, which the ranks' fork server is not
    script, module = SCRIPTS.get(script) if isinstance(script, str) else script, {"trl": trl}.get(library, truestep.trl)
    usual = {
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": EVALUATED if library == "trl" else 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 0,
        "num_train_epochs": 2,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "disable_tqdm": True,
        "bf16": False,
        "use_cpu": not ON_CUDA,
    }
    args = getattr(trl, f"{script.trainer}Config")(str(output), **usual | script.config | arguments)
    train = rows_of(script.row, ROWS, 0)
    given = {"model": str(folder / "llama"), "eval_dataset": rows_of(script.row, EVALUATED, 1)}
    given |= {"train_dataset": train.to_iterable_dataset() if script.streams else train}
    kind = type("Own", (getattr(module, f"{script.trainer}Trainer"),), script.overrides)
    return kind(args=args, **given | script.more(folder) | (more or {}))


def outcome(trainer):
    """Of a trained trainer: on the chief, the saved weights and all logged figures but the times."""
    trainer.save_model()
    if not trainer.is_world_process_zero():
        return None
    weights = load_file(next(Path(trainer.args.output_dir).glob("*model.safetensors")))
    lines = trainer.state.log_history
    history = [{name: float(value) for name, value in line.items() if not name.endswith(TIMES)} for line in lines]
    return {"weights": weights, "history": history}


def run(library, names, folder, output, **arguments):
    outcomes = {}
    for name in names:
        (trainer := build(library, name, folder, output / name, **arguments)).train()
        outcomes[name] = outcome(trainer)
    return outcomes


def row_for(trainer):
    return {
        "SFT": conversation,
        "KTO": implicit_pair,
        "GRPO": lambda draw: {"prompt": asked(draw)},
    }.get(trainer, pair)
