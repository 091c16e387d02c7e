"""A program written against a release keeps working: its documented names, signatures and flags may only grow."""

import json
from pathlib import Path

import pytest

from tests.released.surface import ONLY_HANDED, is_documented, surface
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.quick

RECORDS = sorted(Path(__file__).parent.glob("*/api.json"))


@pytest.fixture(scope="module")
def today():
    return run_ranks(1, surface)[0]


@pytest.fixture(params=RECORDS, ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def accepts_old_calls(old, new):
    def positional(parameters):
        return [name for name, kind, _ in parameters if "POSITIONAL" in kind]

    defaults = {name: default for name, _, default in new}
    added = [entry for entry in new if entry[0] not in {name for name, _, _ in old}]
    return (
        positional(new)[: len(positional(old))] == positional(old)
        # What `**options` took is recorded by name, under "fit".
        and all(name in defaults and default in ("required", defaults[name]) for name, kind, default in old if kind != "VAR_KEYWORD")
        and all(default != "required" or kind.startswith("VAR") for _, kind, default in added)
    )


def test_the_rule_tells_a_break_from_growth():
    a, b = ["a", "POSITIONAL_OR_KEYWORD", "required"], ["b", "POSITIONAL_OR_KEYWORD", "1"]
    assert accepts_old_calls([a, b], [a, b, ["c", "KEYWORD_ONLY", "None"]])
    for new in ([a], [b, a], [a, ["b", b[1], "2"]], [a, ["b", "KEYWORD_ONLY", "1"]], [a, b, ["c", a[1], "required"]]):
        assert not accepts_old_calls([a, b], new)


def test_names_and_signatures(released, today):
    names = {name: old for name, old in released["names"].items() if is_documented(name)}
    assert names.keys() - today["names"].keys() == set()
    calls = {name: old for name, old in names.items() if old is not None and name not in ONLY_HANDED}
    # greater_is_better now follows the metric's name. False for an accuracy stopped a run that was improving.
    calls["EarlyStopping"] = [[*each[:2], "None"] if each[0] == "greater_is_better" else each for each in calls["EarlyStopping"]]
    assert [name for name, old in calls.items() if not accepts_old_calls(old, today["names"][name])] == []


def test_options_of_fit(released, today):
    assert {name: today["fit"].get(name) for name in released["fit"]} == released["fit"]


# A release knew these only to refuse them, so no program can rely on their form.
ONCE_REFUSED = """--model_revision --cache_dir --dtype --hub_model_id --hub_private_repo --label_smoothing_factor --push_to_hub
--neftune_noise_alpha --test_file --tokenizer_name --validation_split_percentage""".split()


def test_flags(released, today):
    assert released["flags"].keys() - today["flags"].keys() == set()
    for flag, (values, default, choices) in released["flags"].items():
        if flag.split()[-1] in ONCE_REFUSED and values == "?":
            continue
        # What took one value may take several.
        assert today["flags"][flag][0] in (values, {"None": "+", "?": "*"}.get(values)), flag
        # Without --chat, `generate` now asks a model in the way that it was trained.
        assert today["flags"][flag][1] == ("None" if flag == "generate --chat" else default), flag
        assert set(choices) <= set(today["flags"][flag][2]), flag
