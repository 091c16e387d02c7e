"""Training gets all of its own rows, wherever they lie, and none that are held apart."""

import openpyxl
import pytest

from tests.support.data import candidates
from truestep.data.readers import sources
from truestep.errors import UsageError

pytestmark = pytest.mark.quick


def rows(path, use="train", **flags):
    allowed = candidates(train_file=str(path), **flags)
    found = getattr(sources.find_sources(allowed.data, allowed.reading, need_train=True), use)
    return [row.values for source in found for row in source.open()]


def texts(path, use="train", **flags):
    return [row["text"] for row in rows(path, use, **flags)]


@pytest.mark.parametrize(
    ("trained", "held"),
    [
        ("billing unit_testing web_dev", ""),
        ("chat code_eval strength_training web-dev", "test"),
        ("data", "holdout held_out testset testa test-00-of-01"),
        ("imdb_train", "imdb_dev imdb_test"),
        ("imdb_training", "imdb_testing"),
    ],
)
def test_a_name_is_a_parts_only_alone_or_beside_one_for_training(write, tmp_path, trained, held):
    names = [*trained.split(), *held.split()]
    for name in names:
        write(f"data/{name}.jsonl", [{"text": name}])
    assert texts(tmp_path / "data") == trained.split()
    assert texts(write("all.jsonl", [{"text": name, "subset": name} for name in names])) == trained.split()


def test_a_file_that_is_named_for_evaluation_leaves_the_training_folder(write, tmp_path):
    _, second, third = (write(f"data/{name}.jsonl", [{"text": name}]) for name in "abc")
    flags = {"validation_file": second, "test_file": third}
    assert texts(tmp_path / "data", **flags) == ["a"]
    assert texts(tmp_path / "data", **flags, former_defaults=True) == ["a", "b", "c"]


def test_a_file_that_is_named_for_evaluation_leaves_a_list_of_training_files(write):
    files = [write(f"{name}.jsonl", [{"text": name}]) for name in "abc"]
    parted = write("d.jsonl", [{"text": "d", "split": "train"}, {"text": "e", "split": "test"}])

    def trained(train_file, **flags):
        allowed = candidates(train_file=train_file, **flags)
        tables = [each.open() for each in sources.find_sources(allowed.data, allowed.reading, need_train=True).train]
        return "".join(row.values["text"] for table in tables for row in table), " ".join(tables[0].notes)

    found, notes = trained(files, validation_file=files[0], test_file=files[2])
    assert found == "b" and "left out of training" in notes
    assert trained(files, validation_file=files[0], former_defaults=True)[0] == "abc"
    assert trained(files[0], validation_file=files[0])[0] == "a"
    assert trained([files[0], parted], test_file=parted)[0] == "ad"
    with pytest.raises(UsageError, match="which is evaluated on"):
        trained(files, validation_file=files[0], mix_weights=(1, 2, 1))


def workbook(path, names):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name in names:
        sheet = book.create_sheet(name)
        sheet.append(["label", "meaning"] if name == "legend" else ["text", "label"])
        sheet.append([name, "a"])
    book.save(path)
    return path


def test_a_workbooks_sheets_are_one_table_or_its_parts(tmp_path):
    months = workbook(tmp_path / "a.xlsx", ["May", "legend", "June"])
    assert texts(months) == ["May", "June"] and texts(months, sheet_name="June") == ["June"]
    assert texts(months, former_defaults=True) == ["May"]
    parts = workbook(tmp_path / "b.xlsx", ["legend", "test", "train"])
    assert texts(parts) == ["train"] and texts(parts, "test", test_file=str(parts)) == ["test"]


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for cells in (["text", "label"], ["one", "a"], ["two"], ["three"], ["four", "b"]):
        book.active.append(cells)
    book.active.merge_cells("B2:B3")
    book.save(tmp_path / "a.xlsx")
    assert [row["label"] for row in rows(tmp_path / "a.xlsx")] == ["a", "a", "", "b"]


def test_a_key_counts_wherever_it_first_appears(write):
    path = write("a.jsonl", [{"text": "a"}] * 1001 + [{"text": "b", "split": "test"}])
    assert set(texts(path)) == {"a"}


def test_a_shard_that_cannot_be_unpacked_is_refused(write, tmp_path):
    write("data/0.jsonl", [{"text": "a"}])
    write("data/0.jsonl.zst", b"\x28\xb5\x2f\xfd")
    assert texts(tmp_path / "data") == ["a"]
    write("data/1.jsonl.zst", b"\x28\xb5\x2f\xfd")
    with pytest.raises(UsageError, match=r"holds 1\.jsonl\.zst"):
        texts(tmp_path / "data")


def test_data_sets_in_memory_do_not_share_their_tokens(prepared, gpt, monkeypatch):
    import datasets

    def load(part):
        return "rows", {"train": datasets.Dataset.from_dict({"text": [part["path"]]})}

    monkeypatch.setattr(sources, "_load_splits", load)
    assert len({prepared(gpt, dataset_name=name).train.fingerprint for name in ("cat", "dog")}) == 2
