"""Tiny random Hugging Face models, and data for them."""

import json
import random

import tokenizers
import torch
import transformers

SPECIAL = ["<pad>", "<unk>", "<s>", "</s>"]
WORDS = [f"w{index}" for index in range(93)]  # 97 tokens in all, which no rank count divides
LAYERS = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "max_position_embeddings": 256}
DECODER = LAYERS | {"intermediate_size": 37, "num_key_value_heads": 1, "head_dim": 8}
ENCODER = LAYERS | {"intermediate_size": 37}
ARCHITECTURES = {
    "llama": DECODER | {"tie_word_embeddings": True},
    "qwen2": DECODER,
    "starcoder2": DECODER,
    "mistral": DECODER | {"sliding_window": 24},
    "gemma2": DECODER | {"sliding_window": 24, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": DECODER | {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": DECODER | {"logits_scaling": 4.0, "attention_multiplier": 0.3},
    "mixtral": DECODER | {"num_local_experts": 3, "intermediate_size": 40},
    "gpt2": {"n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": 256},
    "gpt_neox": ENCODER,
    "opt": LAYERS | {"ffn_dim": 37, "word_embed_proj_dim": 24, "init_std": 0.1},
    "bloom": {"hidden_size": 24, "n_layer": 2, "n_head": 3},
    "mamba": {"hidden_size": 24, "num_hidden_layers": 2, "state_size": 4},
    "bert": ENCODER,
    "roberta": ENCODER | {"type_vocab_size": 1},
    "distilbert": {"dim": 24, "n_layers": 2, "n_heads": 3, "hidden_dim": 37},
    "deberta-v2": ENCODER | {"pooler_hidden_size": 24, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "mpnet": ENCODER | {"pad_token_id": 1},
}  # fmt: skip
ENCODERS = ("bert", "roberta", "distilbert", "deberta-v2", "mpnet")


def make_tokenizer(*, encoder=False, token_types=False):
    vocabulary = {token: index for index, token in enumerate(SPECIAL + WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if encoder:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 2), ("</s>", 3)]
        )
    names = ["input_ids", *(["token_type_ids"] if token_types else []), "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        model_input_names=names,
    )


def save_tiny_model(path, architecture, *, labels=None, dropout=0.0, head=True, **changes):
    """With `labels` (a count) a classifier, and otherwise a language model. Without `head`, only the body."""
    ids = {"vocab_size": len(SPECIAL + WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    # Large weights, so that attention and positions matter as much as in a trained model.
    settings = ids | {"initializer_range": 0.1} | ARCHITECTURES[architecture] | changes
    config = transformers.AutoConfig.for_model(architecture, **settings, **({"num_labels": labels} if labels else {}))
    for name, value in vars(config).items():
        if ("dropout" in name or "pdrop" in name) and isinstance(value, int | float):
            setattr(config, name, dropout)
    auto = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    (auto if head else transformers.AutoModel).from_config(config).save_pretrained(path)
    make_tokenizer(encoder=architecture in ENCODERS, token_types=architecture == "bert").save_pretrained(path)
    return path


REMOTE_CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def save_model_with_code(path):
    (save_tiny_model(path, "llama") / "own.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    own = {"model_type": "own", "auto_map": classes, "architectures": ["OwnForCausalLM"]}
    (path / "config.json").write_text(json.dumps(json.loads((path / "config.json").read_text()) | own))
    return path


def token_rows(count, seed=0, longest=60):
    """Pre-tokenized rows with from 0 to `longest` labelled tokens."""
    generator, rows = random.Random(seed), []
    for index in range(count):
        length = longest + 1 if index == 1 else generator.choice([2, 5, 9, 17, longest // 2, longest])
        ids = [generator.randrange(4, 97) for _ in range(length)]
        unlabelled = {1: 1, 2: length}.get(index, generator.randrange(1, length))
        rows.append({"input_ids": ids, "labels": [-100] * unlabelled + ids[unlabelled:]})
    return rows


def text_rows(count, seed=0, classes=3):
    """Pairs of texts with a label."""
    generator = random.Random(seed)

    def text():
        return " ".join(generator.choices(WORDS, k=generator.choice([1, 3, 8, 20])))

    return [{"first": text(), "second": text(), "label": index % classes} for index in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
