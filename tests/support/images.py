"""Tiny random vision-language models, rows for them, and a plain loop over their own processor and forward."""

import copy
import random

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.chat import tokenizer_for
from tests.support.reference import OPTIMIZERS

TEXT = {"hidden_size": 32, "intermediate_size": 37, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
TEXT |= {"num_key_value_heads": 1, "max_position_embeddings": 1024, "initializer_range": 0.1}
TOWER = {"hidden_size": 16, "intermediate_size": 21, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 24, "patch_size": 4, "initializer_range": 0.1}
QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 21, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"patch_size": 4, "initializer_range": 0.1}
M_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
QWEN_TAGS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
SMOL_TAGS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
SMOL_TAGS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
# For each family: its model type, the tags of its tokenizer, and what its template writes for an image.
FAMILIES = {
    "smolvlm": ("idefics3", SMOL_TAGS, "<image>"),
    "llava": ("llava", ["<image>"], "<image>\n"),
    "gemma3": ("gemma3", ["<start_of_image>", "<image_soft_token>", "<end_of_image>"], "<start_of_image>"),
    "qwen2.5": ("qwen2_5_vl", QWEN_TAGS, "".join(QWEN_TAGS[:3])),
    "qwen3": ("qwen3_vl", QWEN_TAGS, "".join(QWEN_TAGS[:3])),
}
TEMPLATE = (
    "<s>{% for turn in messages %}{{ turn.role[0] }}:{% if turn.content is string %}{{ turn.content }}{% else %}"
    "{% for part in turn.content %}{{ IMAGE if part.type == 'image' else part.text }}{% endfor %}{% endif %}</s>"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def without_video(kind):
    """transformers' processors for videos need torchvision."""
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: ["image_processor", "tokenizer"])})


def processor_of(family):
    kind, tags, image = FAMILIES[family]
    tokenizer = tokenizer_for(None, ["<pad>", *tags])
    tokenizer.pad_token = "<pad>"
    given = {"tokenizer": tokenizer, "chat_template": TEMPLATE.replace("IMAGE", repr(image))}
    if family == "smolvlm":
        pixels = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 48}, max_image_size={"longest_edge": 24})
        return transformers.Idefics3Processor(pixels, image_seq_len=9, **given)
    if family == "llava":
        pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 24}, crop_size={"height": 24, "width": 24})
        options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return transformers.LlavaProcessor(pixels, **options, **given)
    if family == "gemma3":
        names = dict(zip(("boi_token", "image_token", "eoi_token"), tags, strict=True))
        given["tokenizer"] = type(tokenizer)(
            tokenizer_object=tokenizer.backend_tokenizer, extra_special_tokens=names, **tokenizer.special_tokens_map
        )
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
        return transformers.Gemma3Processor(pixels, image_seq_length=36, **given)
    pixels = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 256, "longest_edge": 3000}, patch_size=4)
    return without_video(transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[kind]])(pixels, **given)


def save_vlm(path, family):
    processor, kind = processor_of(family), FAMILIES[family][0]
    tokenizer = processor.tokenizer
    text = TEXT | {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    text |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    ids = tokenizer.convert_tokens_to_ids(FAMILIES[family][1])
    if family == "gemma3":  # with a window that is shorter than an image
        text |= {"sliding_window": 30, "layer_types": ["sliding_attention", "full_attention"]}
        own = {"vision_config": TOWER, "mm_tokens_per_image": 36, "image_token_index": ids[1]}
    elif family.startswith("qwen"):
        more = {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        tower = QWEN_TOWER | (more if family == "qwen3" else {"window_size": 16, "fullatt_block_indexes": [1]})
        names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
        text, own = text | M_ROPE, {"vision_config": tower} | dict(zip(names, ids, strict=True))
    elif family == "llava":
        text, own = text | {"model_type": "llama"}, {"vision_config": TOWER | {"model_type": "clip_vision_model"}}
        own["image_token_index"] = ids[0]
    else:
        text, own = text | {"model_type": "llama"}, {"vision_config": TOWER, "image_token_id": ids[0]}
        own["pad_token_id"] = tokenizer.pad_token_id
    config = transformers.AutoConfig.for_model(kind, text_config=text, **copy.deepcopy(own))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if "mm_input_projection" in name:  # which Gemma starts at zero
            torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(path)
    processor.save_pretrained(path)
    return path


def picture(number):
    width, height = [(48, 48), (64, 32), (30, 56)][number % 3]
    return Image.fromarray(np.random.default_rng(number).integers(256, size=(height, width, 3), dtype=np.uint8))


def questions(count, seed=0):
    """Each is (the question's parts, an answer, a worse one), where a part is a text or a picture's number.

    In windows of 6: the first shares images that stand first and images that do not, the second has no image at all,
    and the third has one row.
    """
    draw = random.Random(seed)

    def text():
        return "".join(draw.choices("abcdefg", k=draw.choice([2, 9, 20])))

    first, second, third = range(10 * seed, 10 * seed + 3)
    shapes = [
        [first, ""],
        ["", second],
        [first, ""],
        [""],
        ["", second, "", third],
        [first, ""],
        *[[""]] * 6,
        [third, ""],
    ]
    return [([text() if part == "" else part for part in shape], text(), text()) for shape in shapes[:count]]


def turn(role, parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    return {"role": role, "content": content}


def as_rows(folder, asked, *, pairs=False):
    """In TRL's spelling. The pictures are saved in the folder."""
    rows = []
    for parts, answer, worse in asked:
        names = [f"{part}.png" for part in parts if isinstance(part, int)]
        for name in names:
            picture(int(name.removesuffix(".png"))).save(folder / name)
        prompt, chosen, rejected = [turn("user", parts)], [turn("assistant", [answer])], [turn("assistant", [worse])]
        own = {"prompt": prompt, "chosen": chosen, "rejected": rejected} if pairs else {"messages": prompt + chosen}
        rows.append(own | {"images": names})
    return rows


def load_vlm(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")


def inputs_of(processor, parts, answer=None):
    turns = [turn("user", parts), *([turn("assistant", [answer])] if answer else [])]
    text = processor.apply_chat_template(turns, add_generation_prompt=answer is None)
    images = [picture(part) for part in parts if isinstance(part, int)]
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


def log_probabilities(model, processor, parts, answer):
    """Those of the answer's tokens, of which each character is one, and of the end token."""
    inputs, count = inputs_of(processor, parts, answer), len(answer) + 1
    logits = model(**inputs).logits[0, -count - 1 : -1]
    return logits.log_softmax(-1).gather(1, inputs["input_ids"][0, -count:, None])


def plain_loop(model, processor, asked, *, batch, steps, reference=None):
    """Trains the model by SGD, with DPO's loss if there is a reference. Returns each step's loss."""
    stepper = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], OPTIMIZERS["sgd"]["learning_rate"])
    windows, losses = [asked[start : start + batch] for start in range(0, len(asked), batch)], []

    def margin(scorer, parts, *answers):
        chosen, rejected = (log_probabilities(scorer, processor, parts, answer).double().sum() for answer in answers)
        return chosen - rejected

    for window in (windows[step % len(windows)] for step in range(steps)):
        if reference:
            gains = torch.stack([margin(model, *row) - margin(reference, *row).detach() for row in window])
            loss = -torch.nn.functional.logsigmoid(0.1 * gains).mean()
        else:
            loss = -torch.cat(
                [log_probabilities(model, processor, parts, answer) for parts, answer, _ in window]
            ).mean()
        loss.backward()
        stepper.step()
        stepper.zero_grad()
        losses.append(loss.item())
    return losses
