"""Rows with images: their spellings, how their files are read, and what is refused."""

import base64
import csv
import io
import json
import random
import shutil
import struct
import zlib

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.data import candidates
from tests.support.images import FAMILIES, as_rows, inputs_of, picture, processor_of, questions, turn
from tests.support.models import write_rows
from truestep.config.job import TokenizerSettings
from truestep.data.batching.order import shuffled_by_image
from truestep.data.images.files import decoded
from truestep.errors import UsageError
from truestep.jobs.data import split_builder
from truestep.models.starting_point import starting_point
from truestep.python.rows import sources_of

ASKED = [([0, "what"], "cat"), (["why"], "so"), (["is", 1, "like", 2], "no")]


def prepared(folder, path, in_memory=None, **flags):
    start = starting_point(TokenizerSettings(model_name_or_path=str(folder)))
    return split_builder(candidates(train_file=str(path), **flags), start, None).prepare(in_memory=in_memory)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def spelt(spelling, parts, answer):
    numbers = [part for part in parts if isinstance(part, int)]
    paths = [f"pictures/{number}.png" for number in numbers]
    trls = [turn("user", parts), turn("assistant", [answer])]

    def text(placeholder):
        return "".join(placeholder if isinstance(part, int) else part for part in parts)

    def openais(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        url = "data:image/png;base64," + base64.b64encode(saved(picture(part))).decode()
        return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}

    def chat(content):
        return [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]

    inline = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": f"pictures/{x}.png"}
        for x in parts
    ]
    llavas = [{"from": "human", "value": text("<image>\n")}, {"from": "gpt", "value": answer}]
    return {
        "trl": {"messages": trls, "images": paths},
        "trl, completion": {"prompt": trls[:1], "completion": trls[1:], "images": paths},
        "llama-factory": {"messages": chat(text("<image>")), "images": paths},
        "llava": {"id": "1", "conversations": llavas} | ({"image": paths if paths[1:] else paths[0]} if paths else {}),
        "openai": {"messages": chat(list(map(openais, parts)))},
        "qwen": {"messages": chat(inline)},
        "alpaca": {"instruction": text("<image>"), "input": "", "output": answer, "images": paths},
        "parquet": {"messages": trls, "images": list(map(picture, numbers))},
        "python": {"messages": trls, "images": list(map(picture, numbers))},
        "csv": {"Question": text("<image>"), "Answer": answer, "Image": json.dumps(paths).replace("/", "\\\\")},
    }[spelling]


SPELLINGS = ["trl", "trl, completion", "llama-factory", "llava", "openai", "qwen", "alpaca", "parquet", "python", "csv"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pictures").mkdir()
    for number in range(3):
        picture(number).save(tmp_path / f"pictures/{number}.png")
    return tmp_path


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_spelling_gives_what_the_processor_gives(folder, vlm, family):
    for spelling in SPELLINGS:
        rows, in_memory = [spelt(spelling, *row) for row in ASKED], None
        if spelling == "parquet":
            datasets.Dataset.from_list(rows).to_parquet(path := folder / "rows.parquet")
        elif spelling == "python":
            path, in_memory = "train_data", sources_of("train_data", rows, None)
        elif spelling == "csv":
            with (path := folder / "rows.csv").open("w", newline="") as file:
                csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
        else:
            path = write_rows(folder / "rows.jsonl", rows)
        data = prepared(vlm(family), path, in_memory)
        for example, (parts, answer) in zip(data.train, ASKED, strict=True):
            found, expected = data.images.own_inputs(example), inputs_of(processor_of(family), parts, answer)
            for name in expected.keys() - {"attention_mask"}:
                assert np.array_equal(found[name], expected[name]), (spelling, name)
            assert data.images.tokenizer.decode(example.labels[example.labels >= 0]) == f"{answer}</s>"


@pytest.mark.parametrize("column", ["image", "Photo"])
def test_images_without_a_placeholder_open_the_first_question(folder, vlm, column):
    rows = [{"question": "what", "answer": "cat", column: "http://127.0.0.1:9/4711"}]
    with pytest.raises(UsageError, match="is a URL, and none is fetched"):
        prepared(vlm("llava"), write_rows(folder / "rows.jsonl", rows))
    rows = [({"picture": "by Ada"} if column == "image" else {}) | rows[0] | {column: "pictures/0.png"}]
    data = prepared(vlm("llava"), write_rows(folder / "rows.jsonl", rows))
    expected = inputs_of(processor_of("llava"), *ASKED[0])["input_ids"]
    assert np.array_equal(data.images.own_inputs(data.train[0])["input_ids"], expected)


@pytest.mark.parametrize(
    "row",
    [
        {"texts": [{"user": "what", "assistant": "cat", "source": "The Cauldron"}]},
        {"question": "what", "answer": ["cat"]},
        {"question": "what", "answer": "cat", "type": "image"},
    ],
    ids=str,
)
def test_public_data_sets_habits(folder, vlm, row):
    data = prepared(vlm("llava"), write_rows(folder / "rows.jsonl", [row | {"images": ["pictures/0.png"]}] * 2))
    expected = inputs_of(processor_of("llava"), *ASKED[0])["input_ids"]
    assert np.array_equal(data.images.own_inputs(data.train[0])["input_ids"], expected)


def test_images_load_as_a_person_sees_them():
    upright = Image.fromarray(np.kron([[0, 255], [255, 255], [0, 0]], np.ones((16, 16))).astype(np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6  # a phone that was held upright stores the picture on its side
    hidden = Image.merge("LA", [Image.new("L", upright.size), upright.point(lambda value: 255 - value)])
    files = {
        "grey": saved(upright),
        "turned": saved(upright.rotate(90, expand=True), "JPEG", exif=exif),
        "cmyk": saved(upright.convert("CMYK"), "JPEG"),
        "transparent": saved(hidden),
        "palette": saved(upright.convert("P"), "GIF", transparency=255),
        "16 bits": saved(deep := Image.fromarray(np.asarray(upright).astype(np.uint16) * 256 + 255)),
        "16 bits as PGM": saved(deep, "PPM"),
        "32 bits": saved(upright.convert("I"), "TIFF"),
    }
    for name, content in files.items():
        assert np.abs(np.asarray(decoded(content), int) - np.asarray(upright)[..., None]).max() < 8, name


def test_an_image_of_no_known_scale_is_refused():
    with pytest.raises(UsageError, match="values from 0 to 1, of no known scale"):
        decoded(saved(Image.fromarray(np.eye(8, dtype=np.float32)), "TIFF"))


def claiming(width, height):
    """A small PNG file whose header claims that size."""
    content, header = saved(picture(0)), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"images": ["pictures/9.png"]}, {}, "there is no image .*9.png"),
        ({"images": ["half.png"]}, {}, "half.png' is broken"),
        ({"images": ["rows.jsonl"]}, {}, "is broken .it is none of JPEG"),
        ({"images": ["large.png"]}, {}, "over the limit of 89,478,485 pixels"),
        ({"images": ["huge.png"]}, {}, "over the limit of 89,478,485 pixels"),
        ({"images": ["thin.png"]}, {}, "refuses an image of 900 x 1"),
        ({"images": ["http://127.0.0.1:9/a.png"]}, {}, "is a URL, and none is fetched"),
        ({"images": ["data:image/png;base64,a"]}, {}, "not in base64"),
        ({"images": [7]}, {}, "7 is no image"),
        ({"images": []}, {}, "1 placeholder for 0 images"),
        ({"messages": [turn("user", [0, 0]), turn("assistant", ["a"])]}, {}, "2 placeholders for 1 image"),
        ({"messages": [turn("user", ["a"]), turn("assistant", ["a"])]}, {}, "0 placeholders for 1 image"),
        ({"messages": [turn("user", ["a"]), turn("assistant", [0])]}, {}, "an answer holds an image"),
        ({"messages": [turn("user", [0, "<|image_pad|>"]), turn("assistant", ["a"])]}, {}, "2 times for 1 image"),
        ({}, {"max_seq_length": 30}, "the limit of 30 tokens would cut off an image"),
    ],
)
def test_a_bad_row_is_refused_by_its_number(folder, vlm, change, flags, message):
    files = {"half": saved(picture(0))[:900], "large": claiming(10_000, 9_000), "huge": claiming(60_000, 60_000)}
    for name, content in (files | {"thin": saved(Image.new("L", (900, 1)))}).items():
        (folder / f"{name}.png").write_bytes(content)
    rows = [spelt("trl", *ASKED[1]), spelt("trl", *ASKED[0]) | change]
    with pytest.raises(UsageError, match=f"rows.jsonl, line 2: .*{message}"):
        prepared(vlm("qwen3"), write_rows(folder / "rows.jsonl", rows), **flags)


def test_other_tasks_and_models_refuse_images(folder, vlm, tiny_model):
    path = write_rows(folder / "rows.jsonl", [{"prompt": "a", "completion": "b", "image": "pictures/0.png"}])
    for model, flags in ((tiny_model("llama"), {}), (vlm("llava"), {"task": "kto"})):
        with pytest.raises(UsageError, match=r"'image' holds images.*need a vision-language model"):
            prepared(model, path, **flags)
    for flags in ({}, {"prompt_column": "prompt"}):
        with pytest.raises(UsageError, match=r"'image' holds images.*grpo reads no images"):
            prepared(vlm("llava"), path, task="grpo", **flags)
    with pytest.raises(UsageError, match="--max_pixels is for images"):
        prepared(vlm("llava"), write_rows(path, [{"prompt": "a", "completion": "b"}]), max_pixels=99)


def test_the_data_is_known_by_its_images_and_not_by_their_place(folder, vlm, tmp_path_factory):
    path = write_rows(folder / "rows.jsonl", [spelt("trl", *row) for row in ASKED])
    moved = shutil.copytree(folder, tmp_path_factory.mktemp("other") / "copy")
    first, second = (prepared(vlm("llava"), own) for own in (path, moved / path.name))
    assert first.train.fingerprint == second.train.fingerprint
    picture(3).save(folder / "pictures/0.png")
    assert prepared(vlm("llava"), path).train.fingerprint != first.train.fingerprint
    assert "pixel_values" in second.images.own_inputs(second.train[0])
    with pytest.raises(UsageError, match=r"0\.png has changed since the job began"):
        first.images.own_inputs(first.train[0])


@pytest.mark.parametrize(("family", "side", "tokens"), [("smolvlm", 24, 9), ("qwen3", 24, 9), ("llava", 9, 36)])
def test_max_pixels_scales_images_down(folder, vlm, family, side, tokens):
    path = write_rows(folder / "rows.jsonl", [spelt("trl", *ASKED[0])])
    whole, small = (prepared(vlm(family), path, max_pixels=most) for most in (None, side * side))
    assert (small.train[0].input_ids < 0).sum() == tokens
    assert not torch.equal(*(data.images.own_inputs(data.train[0])["pixel_values"] for data in (whole, small)))


def test_an_images_questions_are_shuffled_and_held_out_together(tmp_path, vlm):
    asked = [([number, text], "a", "b") for number in range(30) for text in "abcd"] + questions(13)[6:12]
    random.Random(0).shuffle(asked)
    path = write_rows(tmp_path / "rows.jsonl", as_rows(tmp_path, asked))
    data = prepared(vlm("llava"), path, validation_split_percentage=20)
    trained, held = ({digest for example in own for digest in example.images} for own in (data.train, data.eval))
    assert held and not trained & held
    first, second = (shuffled_by_image(data.train, None, 0, epoch).tolist() for epoch in range(2))
    assert first != second and sorted(first) == list(range(len(data.train)))
    groups = data.train.image_groups[first]
    assert (groups[1:] != groups[:-1]).sum() + 1 == len(set(groups))
