"""`extract`, `import` and `fit` read a column of labels alike: its spellings, marks, lists and counts."""

import json

import numpy as np
import polars as pl
import pytest
from sklearn.preprocessing import MultiLabelBinarizer
from small_sources import put

import tunnelprobe
from tunnelprobe.cache.reading import open_cache
from tunnelprobe.data.modalities import TEXT
from tunnelprobe.data.sources import open_dataset
from tunnelprobe.errors import InputError
from tunnelprobe.probes.options import ProbeOptions
from tunnelprobe.probes.rows import CachedRows
from tunnelprobe.probes.targets import read_targets

pytestmark = pytest.mark.filterwarnings("error::tunnelprobe.errors.TunnelprobeWarning")

N_ROWS = 240
N_TRAIN = 120
SPLITS = ["train"] * N_TRAIN + ["test"] * N_TRAIN


def repeated(cells):
    return [cells[row % len(cells)] for row in range(N_ROWS)]


def imported(path, labels, features=None):
    features = np.random.default_rng(0).normal(size=(N_ROWS, 3)) if features is None else features
    arrays = {"labels": np.asarray(labels), "x": features}
    train = {name: values[:N_TRAIN] for name, values in arrays.items()}
    test = {name: values[N_TRAIN:] for name, values in arrays.items()}
    tunnelprobe.import_features(path, "data", train=train, test=test)
    return path


def target_of(cache, **options):
    options = ProbeOptions(**options)
    (target,) = read_targets(CachedRows(open_cache(cache).dataset("data"), options.targets), options)
    return target


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("labels") / "c.zarr", repeated([0, 1]))


def names_by_row(target):
    return [target.names[value] if value >= 0 else None for value in target.values[0]]


@pytest.fixture(params=["extract", "import", "fit"])
def classes_by_row(request, cache, tmp_path):
    """Return a function that gives each row's class as one of the commands reads it, or None."""

    def read(cells, **options):
        cells = repeated(cells)
        if request.param == "import":
            return names_by_row(target_of(imported(tmp_path / "c.zarr", cells), **options))
        if request.param == "fit":
            return names_by_row(target_of(cache, targets={"y": cells}, **options))
        table = pl.DataFrame({"text": [f"row {n}" for n in range(N_ROWS)], "label": cells, "split": SPLITS})
        table.write_csv(tmp_path / "t.csv")
        dataset = open_dataset(tmp_path / "t.csv", modality=TEXT, **options)
        found = [None] * N_ROWS
        for split in dataset.splits.values():
            for row, label in zip(split.indices, split.labels, strict=True):
                found[row] = dataset.classes[label]
        return found

    return read


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0", "1", "00", "01", "False", "TRUE", "0.0", "+1"], ["0", "1"]),
        (["no", "yes", "0", "1"], ["0", "1"]),
        (["false", "true", "FALSE", "True"], ["false", "true"]),
        (["10", "9.0"], ["10", "9"]),
        (["007", "012"], ["007", "012"]),
        (["ice\xa0cream", "cafe\u0301", " ice  cream", "café"], ["ice cream", "café"]),
        (["a", "A"], None),
        (["yes", "no"], None),
        (["-1", "1"], None),
        (["-2", "-1", "0", "1"], None),
        (["+", "-"], None),
        (["pickup", "truck", "pickup truck"], None),
        (["good", "very good", "bad", "very bad"], None),
        (["tench, Tinca tinca", "maillot", "maillot, tank suit", "kite, hawk"], None),
        (["[noise]", "[music]"], None),
    ],
)
def test_spellings_of_one_value_are_one_class_and_names_stay(classes_by_row, cells, expected):
    assert classes_by_row(cells) == repeated(expected or cells)


@pytest.mark.parametrize(
    ("classes", "mark"),
    [
        (["0", "1"], "None"),
        (["0", "1"], "?"),
        (["0", "1"], "-1"),
        (["0", "1", "2"], "255"),
        (["0", "1"] * 3 + ["1"], "unsure if 1"),
        (["cat", "dog"], "NA"),
        (["cat", "dog"], "Unknown"),
        (["cat", "dog"], "#REF!"),
    ],
)
def test_a_mark_is_an_error_until_an_option_settles_it(classes_by_row, classes, mark):
    cells = [*classes, mark]
    with pytest.raises(InputError, match="--missing") as refusal:
        classes_by_row(cells)
    assert f'"{mark}"' in str(refusal.value)
    assert classes_by_row(cells, missing=mark) == repeated([*classes, None])
    assert classes_by_row(cells, classes=classes) == repeated([*classes, None])
    assert classes_by_row(cells, classes=cells) == repeated(cells)
    assert classes_by_row(cells, missing="") == repeated(cells)


def test_one_mark_does_not_settle_another(classes_by_row):
    with pytest.raises(InputError, match=r"--missing '-1,\?'"):
        classes_by_row(["0", "1", "-1.0", "?"], missing=-1)
    assert classes_by_row(["0", "1", "-1.0", "?"], missing=[-1, "?"]) == repeated(["0", "1", None, None])


def test_names_that_differ_in_case_are_merged_or_kept_apart_as_the_user_says(cache):
    targets = {"y": repeated(["Co", "CO", "Fe"])}
    with pytest.raises(InputError, match=r"differ only in case.*--classes"):
        target_of(cache, targets=targets)
    assert names_by_row(target_of(cache, targets=targets, classes="Co,Fe")) == repeated(["Co", "Co", "Fe"])
    assert names_by_row(target_of(cache, targets=targets, classes="Co,CO,Fe")) == targets["y"]
    with pytest.raises(InputError, match="a full stop"):
        target_of(cache, targets={"y": repeated(["pug", "pug.", "beagle"])})
    with pytest.raises(InputError, match='no class "Cu"'):
        target_of(cache, targets=targets, classes="Co,Cu")


def test_marked_rows_are_neither_trained_on_nor_scored(tmp_path, cli):
    labels = np.array(repeated([0, 1, -1]))
    features = np.c_[np.where(labels < 0, np.arange(N_ROWS) % 2, labels), np.arange(N_ROWS) / 1e3]
    cache = imported(tmp_path / "c.zarr", labels, features)
    assert cli("fit", cache, "--all-layers", "--out", tmp_path / "p.csv").status == 2
    assert cli("fit", cache, "--all-layers", "--out", tmp_path / "p.csv", "--missing", "-1").status == 0
    assert pl.read_csv(tmp_path / "p.csv")["n_classes", "n_train", "n_test", "accuracy"].row(0) == (
        2,
        80,
        80,
        1,
    )


def test_a_code_among_measurements_is_an_error_until_it_is_named(cache):
    values = np.array(repeated([1.5, 2.25, -999, 7.0]))
    with pytest.raises(InputError, match=r"--missing -999\.0"):
        target_of(cache, targets={"y": values})
    found = target_of(cache, targets={"y": values}, missing="-999").values[0]
    np.testing.assert_array_equal(found, np.where(values < 0, np.nan, values))


def test_an_uncertain_flag_is_left_out_of_its_own_label_only(cache):
    targets = {"edema": repeated([1, 0, -1]), "mass": repeated([0, 1])}
    with pytest.raises(InputError, match="--missing -1"):
        target_of(cache, targets=targets, target="edema,mass")
    target = target_of(cache, targets=targets, target="edema,mass", missing="-1")
    assert (target.task, target.values.tolist()) == ("multilabel", list(targets.values()))


SETS = [["joy"], ["fear"], ["love"], ["joy", "fear"], ["love", "joy"], ["fear", "love", "joy"]]
NUMBERED = [[["fear", "joy", "love"].index(name) for name in names] for names in SETS]
LISTS = {
    "bars": ["|".join(names) for names in SETS],
    "commas": [",".join(names) for names in SETS],
    "commas and spaces": [", ".join(names) for names in SETS],
    "semicolons": [";".join(names) for names in SETS],
    "Python": list(map(str, SETS)),
    "JSON": list(map(json.dumps, SETS)),
    "NumPy": [str(np.array(names)) for names in SETS],
    "numbers": list(map(str, NUMBERED)),
    "numbers and commas": [",".join(map(str, numbers)) for numbers in NUMBERED],
    "numbers and spaces": [" ".join(map(str, numbers)) for numbers in NUMBERED],
    "flags": [str([int(n in numbers) for n in range(3)]) for numbers in NUMBERED],
}
FLAGS = MultiLabelBinarizer().fit_transform(repeated(SETS)).T


@pytest.mark.parametrize("form", LISTS)
def test_lists_are_several_labels_by_default(cache, tmp_path, form):
    cells = repeated(LISTS[form])
    for target in (target_of(cache, targets={"y": cells}), target_of(imported(tmp_path / "c.zarr", cells))):
        assert target.task == "multilabel"
        np.testing.assert_array_equal(target.values, FLAGS)


@pytest.mark.parametrize("lists", [SETS, NUMBERED, [[0], [], [1]]], ids=["names", "numbers", "one or none"])
@pytest.mark.parametrize("name", ["t.jsonl", "t.json", "t.parquet"])
def test_typed_lists_are_several_labels(cache, tmp_path, name, lists):
    table = pl.DataFrame({"sample_id": [*range(N_TRAIN)] * 2, "split": SPLITS, "labels": repeated(lists)})
    write = {"t.jsonl": table.write_ndjson, "t.json": table.write_json, "t.parquet": table.write_parquet}
    write[name](tmp_path / name)
    expected = MultiLabelBinarizer().fit_transform(repeated(lists)).T
    np.testing.assert_array_equal(target_of(cache, targets=tmp_path / name).values, expected)


@pytest.mark.parametrize(
    ("cells", "n_labels", "other"),
    [
        (["red,small", "red,large", "blue,small", "blue,large"], 4, "classes"),
        (["haze", "road", "haze road", "road haze"], 2, "classes"),
        (["0", "1", "2", "0,1", "0,2", "1,2"], 3, "regression"),
    ],
)
def test_what_may_be_a_list_is_an_error_until_the_task_is_given(cache, cells, n_labels, other):
    targets = {"y": repeated(cells)}
    with pytest.raises(InputError, match="--task multilabel"):
        target_of(cache, targets=targets)
    assert len(target_of(cache, targets=targets, task="multilabel").names) == n_labels
    assert len(np.unique(target_of(cache, targets=targets, task=other).values)) == len(cells)


@pytest.mark.parametrize(("name", "mean"), [("cells", 20), ("cells", 2), ("label", 20)])
def test_counts_are_an_error_until_the_task_is_given(cache, name, mean):
    counts = np.random.default_rng(0).poisson(mean, N_ROWS)
    with pytest.raises(InputError, match="--task regression or --task classes"):
        target_of(cache, targets={name: counts})
    assert target_of(cache, targets={name: counts}, task="regression").values[0].tolist() == counts.tolist()
    assert names_by_row(target_of(cache, targets={name: counts}, task="classes")) == list(map(str, counts))


def test_so_are_whole_floats_that_may_be_classes_with_gaps(cache):
    numbers = np.random.default_rng(0).poisson(20, N_ROWS).astype(float)
    assert target_of(cache, targets={"y": numbers}).task == "regression"
    with pytest.raises(InputError, match="--task classes"):
        target_of(cache, targets={"y": np.r_[np.nan, numbers[1:]]})


def test_so_are_the_counts_of_an_import(tmp_path):
    counts = np.random.default_rng(0).poisson(20, N_ROWS)
    for name, labels in (("seen", np.tile(counts[:N_TRAIN], 2)), ("unseen", np.r_[counts[:-1], 70])):
        cache = imported(tmp_path / f"{name}.zarr", labels)
        with pytest.raises(InputError, match="--task regression"):
            target_of(cache)
        assert target_of(cache, task="regression").values[0].tolist() == labels.tolist()


@pytest.mark.parametrize(
    "sizes",
    [
        dict.fromkeys(range(3, 120, 10), 10),
        dict(enumerate([40, 25, 16, 11, 8, 6, 4, 3, 2, 2, 2, 1])),
        dict(enumerate([4, 20, 3, 15, 9, 22, 2, 11, 6, 18, 3, 7])),
    ],
    ids=["a balanced subset", "a long tail", "uneven"],
)
def test_numbered_classes_need_no_task(tmp_path, sizes):
    labels = np.tile(np.repeat(list(sizes), list(sizes.values())), 2)
    assert names_by_row(target_of(imported(tmp_path / "c.zarr", labels))) == list(map(str, labels))


@pytest.mark.parametrize("mark", [-1, None])
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize("in_one_table", [True, False])
def test_val_serves_as_test_where_the_test_labels_are_hidden(tmp_path, in_one_table, suffix, mark):
    splits = ["train"] * 6 + ["validation"] * 4 + ["test"] * 4
    table = pl.DataFrame({"text": list("abcdefghijklmn"), "label": [0, 1] * 5 + [mark] * 4, "split": splits})
    tables = {"all": table} if in_one_table else {s: table.filter(split=s).drop("split") for s in set(splits)}
    for name, part in tables.items():
        write = {".csv": part.write_csv, ".jsonl": part.write_ndjson, ".parquet": part.write_parquet}[suffix]
        write(tmp_path / f"{name}{suffix}")
    dataset = open_dataset(tmp_path / f"all{suffix}" if in_one_table else tmp_path, modality=TEXT)
    test = dataset.splits["test"]
    assert (dataset.classes, list(map(test.read, range(len(test))))) == (("0", "1"), list("ghij"))


def test_spellings_merge_across_the_tables_of_one_dataset(tmp_path):
    put(tmp_path / "train.csv", "text,label\na,True\nb,False\n")
    put(tmp_path / "test.csv", "text,label\nc,0\nd,1\n")
    dataset = open_dataset(tmp_path, modality=TEXT)
    assert [split.labels.tolist() for split in dataset.splits.values()] == [[1, 0], [0, 1]]


def test_a_row_with_an_empty_label_is_left_out_only_when_asked(tmp_path):
    path = put(tmp_path / "t.csv", "text,label,split\na,x,train\nb,,train\nc,y,train\nd,x,test\ne,y,test\n")
    with pytest.raises(InputError, match=r"data row 2 is empty.*--missing ''"):
        open_dataset(path, modality=TEXT)
    assert list(open_dataset(path, modality=TEXT, missing="").splits["train"].indices) == [0, 2]
