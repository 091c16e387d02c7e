"""Pictures of one coloured shape in a corner, with three questions about each.

python shapes.py draw FOLDER writes the pictures, train.jsonl and test.jsonl.
python shapes.py score FILE gives the accuracy of what `truestep generate` has written for test.jsonl.
"""

import json
import random
import re
import sys
from pathlib import Path

from PIL import Image, ImageDraw

QUESTIONS = {
    "What colour is the shape?": ["red", "green", "blue", "orange", "purple"],
    "How many sides does the shape have?": ["3", "4", "5", "6"],
    "In which corner is the shape?": ["top left", "top right", "bottom left", "bottom right"],
}
WORDS = {"three": "3", "four": "4", "five": "5", "six": "6", "upper": "top", "lower": "bottom"}


def draw(folder, counts=(("train", 72), ("test", 16))):
    chance = random.Random(0)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for split, count in counts:
        rows = []
        for number in range(count):
            colour, sides, corner = answers = [chance.choice(choices) for choices in QUESTIONS.values()]
            x, y = (chance.randint(55, 75) + 128 * (side in corner) for side in ("right", "bottom"))
            picture, name = Image.new("RGB", (256, 256), "white"), f"pictures/{split}-{number}.png"
            ImageDraw.Draw(picture).regular_polygon((x, y, chance.randint(38, 52)), int(sides), fill=colour)
            picture.save(folder / name)
            rows += [{"image": name, "question": q, "answer": a} for q, a in zip(QUESTIONS, answers, strict=True)]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def is_right(row):
    """The wording is free, so that a model which has not been tuned loses nothing by answering in a sentence."""
    said = " ".join(WORDS.get(word, word) for word in re.findall(r"\w+", row["completion"].lower()))
    return [choice for choice in QUESTIONS[row["question"]] if choice in said] == [row["answer"]]


def score(path):
    rows = list(map(json.loads, path.read_text().splitlines()))
    for question in (*QUESTIONS, "All"):
        own = [is_right(row) for row in rows if question in ("All", row["question"])]
        print(f"{sum(own):3} of {len(own)}  {question}")


if __name__ == "__main__":
    {"draw": draw, "score": score}[sys.argv[1]](Path(sys.argv[2]))
