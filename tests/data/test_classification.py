import pytest

from truestep.errors import UsageError

pytestmark = pytest.mark.quick


def labelled(*labels):
    return [{"text": f"row {number}", "label": label} for number, label in enumerate(labels)]


def targets(store):
    return [example.target for example in store]


def test_pairs_are_the_tokenizers_own_and_truncation_is_counted(prepared, bert, write):
    pairs = [("the cat", "a dog"), ("the cat sat " * 20, "the mat")]
    rows = [{"premise": a, "hypothesis": b, "label": n} for n, (a, b) in enumerate(pairs)]
    data = prepared(bert, write("a.jsonl", rows), max_length=16)
    for example, pair in zip(data.train, pairs, strict=True):
        expected = bert(*pair, truncation=True, max_length=16)
        assert example.input_ids.tolist() == expected["input_ids"]
        assert example.token_type_ids.tolist() == expected["token_type_ids"]
        assert example.labels is None
    assert any("1 row truncated to 16 tokens (line 2)" in notice for notice in data.notices)


@pytest.mark.parametrize(
    ("labels", "names", "expected"),
    [
        (["pos", "neg", "pos"], ("neg", "pos"), [1, 0, 1]),
        (["pos", " Pos ", "neg", "pos"], ("neg", "pos"), [1, 1, 0, 1]),
        ([10, "2", 2.0, -2], ("-2", "2", "10"), [2, 1, 1, 0]),
        ([True, "FALSE", "true"], ("false", "true"), [1, 0, 1]),
        (["NA", "None", "é", "e\u0301"], ("NA", "None", "é"), [0, 1, 2, 2]),
        ([0.5, 2, "1e-1", "1,234.5"], None, [0.5, 2, 0.1, 1234.5]),
        (["0,5", "2", "1,234", "1.234,5"], None, [0.5, 2, 1.234, 1234.5]),
    ],
)
def test_labels(prepared, bert, write, labels, names, expected):
    data = prepared(bert, write("a.jsonl", labelled(*labels)))
    assert (data.task, data.label_names, data.is_regression) == ("classification", names, names is None)
    assert targets(data.train) == expected
    assert type(data.train[0].target) is (int if names else float)


def test_the_regression_flag_overrides_the_guess(prepared, bert, write):
    assert targets(prepared(bert, write("a.jsonl", labelled(1, 5)), regression=True).train) == [1.0, 5.0]
    assert prepared(bert, write("b.jsonl", labelled("1.1", "1.10")), regression=False).label_names == ("1.1", "1.10")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0.5, 1.5, "n/a"], "line 3: the label 'n/a' is not a finite number"),
        (["1,234", "2,500"], "line 1: the comma in 1,234 may mark decimals or thousands"),
        (["1.5", "2,5"], "line 2: 2,5 has a decimal comma, but 1.5"),
        ([{"a": "b"}], "line 1: the label .* is not a single value"),
        (["a", "a"], "every row has the label 'a'"),
        ([None, ""], "'label' is empty in every row"),
    ],
)
def test_bad_labels(prepared, bert, write, labels, message):
    with pytest.raises(UsageError, match=message):
        prepared(bert, write("a.jsonl", labelled(*labels)))


def test_rows_without_a_label_are_skipped_and_shown(prepared, bert, write):
    data = prepared(bert, write("a.jsonl", labelled("a", None, "b", " ", float("nan"))))
    assert targets(data.train) == [0, 1]
    assert any("3 rows skipped for having no label (line 2, line 4, line 5)" in notice for notice in data.notices)


def test_validation_uses_the_training_labels_and_columns(prepared, bert, write):
    train = write("train.csv", "text,label\none,a\ntwo,b\nthree,c\n")
    data = prepared(bert, train, validation_file=write("dev.csv", "Label,Text\nC,three\n"), text_columns=["0"])
    assert targets(data.eval) == [2]
    assert data.eval[0].input_ids.tolist() == data.train[2].input_ids.tolist()
    with pytest.raises(UsageError, match=r"bad.csv, line 3: the label 'd' is unknown to the training data"):
        prepared(bert, train, validation_file=write("bad.csv", "text,label\none,a\nfour,d\n"))


def test_a_sample_of_a_sorted_file_keeps_every_class(prepared, bert, write):
    path = write("a.jsonl", labelled("a", "a", "b", "c"))
    data = prepared(bert, path, validation_file=path, max_train_samples=2, max_eval_samples=3)
    assert (data.label_names, targets(data.train), targets(data.eval)) == (("a", "b", "c"), [0, 0], [0, 0, 1])
    assert any("have 1 of 3 labels" in notice for notice in data.notices)


def test_a_tuned_models_labels_keep_their_order(prepared, bert, write):
    known = ("pos", "neutral", "neg")
    data = prepared(bert, write("a.jsonl", labelled("neg", "POS")), known_labels=known)
    assert (data.label_names, targets(data.train)) == (known, [2, 0])
    other = write("b.jsonl", labelled("neg", "spam"))
    assert prepared(bert, other, known_labels=known).label_names == ("neg", "spam")

    only_evaluate = {"known_labels": known, "need_train": False}
    data = prepared(bert, validation_file=write("c.jsonl", labelled(2)), **only_evaluate)
    assert (data.train, data.label_names, targets(data.eval)) == (None, known, [2])
    with pytest.raises(UsageError, match="line 2: the label 'spam' is unknown to the model"):
        prepared(bert, validation_file=other, **only_evaluate)


def test_a_tuned_models_head_decides_what_numbers_mean(prepared, bert, write):
    assert prepared(bert, write("a.jsonl", labelled(1, 5)), known_labels=["LABEL_0"]).is_regression
    assert targets(prepared(bert, write("b.jsonl", labelled(0.5, 1.5)), known_labels=["1.5", "0.5"]).train) == [1, 0]
    with pytest.raises(UsageError, match="the label '0' is unknown to the model"):
        prepared(bert, validation_file=write("c.jsonl", labelled(0, 1)), known_labels=["1", "2"], need_train=False)


@pytest.mark.parametrize(
    "content",
    [
        'Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\t"the cat\ta dog\n0\t9\t5\tyes\tno\n',
        'idx\tlabel\tsentence1\tsentence2\n0\t1\t"the cat\ta dog\n1\t0\tyes\tno\n',
    ],
)
def test_a_glue_task_on_local_files(prepared, bert, write, content):
    path = write("train.tsv", content)
    data = prepared(bert, path, task_name="MRPC")
    assert (data.label_names, targets(data.train)) == (("not_equivalent", "equivalent"), [1, 0])
    assert data.train[0].input_ids.tolist() == bert('"the cat', "a dog")["input_ids"]
    reordered = prepared(bert, path, task_name="mrpc", known_labels=["equivalent", "not_equivalent"])
    assert targets(reordered.train) == [0, 1]


def test_a_data_set_keeps_its_class_names_and_splits(prepared, bert, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    features = datasets.Features(sentence=datasets.Value("string"), label=datasets.ClassLabel(names=["z", "a", "m"]))
    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_dict({"sentence": ["yes", "no", "why"], "label": [1, 0, -1]}, features),
        validation=datasets.Dataset.from_dict({"sentence": ["the cat"], "label": [2]}, features),
    )
    splits.save_to_disk(tmp_path / "saved")
    for name, split in splits.items():
        split.to_parquet(tmp_path / "glue" / "sst2" / f"{name}.parquet")
    (tmp_path / "glue" / "README.md").write_text("---\nconfigs:\n- config_name: sst2\n  data_dir: sst2\n---\n")
    monkeypatch.setattr("truestep.data.readers.sources.GLUE_DATASET", str(tmp_path / "glue"))
    folder = tmp_path / "glue" / "sst2"
    for settings in (
        {"task_name": "sst2"},
        {"dataset_name": str(tmp_path / "glue"), "dataset_config_name": "sst2"},
        {"dataset_name": str(tmp_path / "saved")},
        {"train_file": str(folder / "train.parquet"), "validation_file": str(folder / "validation.parquet")},
    ):
        data = prepared(bert, **settings)
        assert (data.label_names, targets(data.train), targets(data.eval)) == (("z", "a", "m"), [1, 0], [2])
    with pytest.raises(UsageError, match=r"cannot be loaded: .*'nope'"):
        prepared(bert, dataset_name=str(tmp_path / "glue"), dataset_config_name="nope")
