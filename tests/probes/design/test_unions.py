"""Probes of several datasets at once, against scikit-learn on the stacked rows, and against leaks."""

import re

import numpy as np
import polars as pl
import pytest
import torch
from sequence_models import WORDS, saved, text_model
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from target_problems import N_TRAIN, TEST, TRAIN, kept, make_rows

from tunnelprobe import (
    InputError,
    TunnelprobeWarning,
    embed,
    export,
    extract,
    fit,
    import_features,
    load_probe,
    metrics,
    mistakes,
    predict,
    run_study,
    write_report,
)
from tunnelprobe.cache.reading import open_cache

pytestmark = pytest.mark.filterwarnings("ignore::tunnelprobe.TunnelprobeWarning")

RIDGE = {"solver": "ridge", "l2": 0.1}
NEAREST = {"solver": "knn", "neighbors": 1, "metric": "euclidean"}  # the probe that gains most from a leak
NAMES = np.array(["ant", "bee", "cow"])
ROWS = {"a": make_rows(0), "b": make_rows(1), "c": make_rows(2)}


def write(path, name, features, labels, spans=None, store=None, **columns):
    arrays = {"x": features.astype(np.float32), "labels": labels, **columns}
    spans = spans or {"train": TRAIN, "test": TEST}
    splits = {split: {key: array[rows] for key, array in arrays.items()} for split, rows in spans.items()}
    import_features(path, name, **splits, store=store)
    return path


def stacked(key, rows, names="ab"):
    return np.concatenate([(ROWS[name][0] if key == "x" else ROWS[name][1][key])[rows] for name in names])


def ridge(features, values):
    return make_pipeline(StandardScaler(), Ridge(0.1 * len(features))).fit(features.astype(float), values)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    path = tmp_path_factory.mktemp("unions") / "c.zarr"
    for name, (features, columns) in ROWS.items():
        more = {"age": columns["age"]} if name != "c" else {}
        write(path, name, features, NAMES[columns["labels"]], **more)
    return path


# What is fitted, and what it is tested on


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_call_gives_the_whole_matrix(cache, tmp_path, device):
    options = {"datasets": "a,b,a+b", "test_on": "a,b,c", "out": tmp_path / "p.csv", "device": device}
    table = fit(cache, **RIDGE, **options)
    assert set(table["dataset", "test_on"].rows()) == {
        *(("a", None), ("a", "b"), ("a", "c"), ("b", None), ("b", "a"), ("b", "c")),
        *(("a+b", None), ("a+b", "a"), ("a+b", "b"), ("a+b", "c")),
    }
    union = table.filter(dataset="a+b")
    model = ridge(stacked("x", TRAIN), np.eye(3)[stacked("labels", TRAIN)])
    for row in union.iter_rows(named=True):
        tested = row["test_on"] or "ab"
        predicted = model.predict(stacked("x", TEST, tested)).argmax(1)
        is_wrong = predicted != stacked("labels", TEST, tested)
        assert (row["n_train"], row["n_test"]) == (2 * N_TRAIN, len(predicted))
        assert row["score"] == pytest.approx(1 - is_wrong.mean())
        ids = [
            f"{name}/{index}" if len(tested) > 1 else str(index) for name in tested for index in range(200)
        ]
        wrong = mistakes(table, dataset="a+b", test_on=row["test_on"])
        assert set(wrong["sample_id"]) == set(np.array(ids)[is_wrong])
    outputs = load_probe(table, dataset="a+b")(stacked("x", TEST)).detach()
    np.testing.assert_allclose(outputs, model.predict(stacked("x", TEST)), atol=1e-4)
    assert metrics(table).height == 10


def test_a_repeated_fit_is_reused_until_a_member_changes(tmp_path, caplog):
    for name in "ab":
        path = write(tmp_path / "c.zarr", name, ROWS[name][0], ROWS[name][1]["labels"])
    options = {"datasets": "a+b", "out": tmp_path / "p.csv", **RIDGE}
    first = fit(path, **options)
    assert fit(path, **options).equals(first)  # even in its seconds
    splits = {"train": TRAIN, "test": TEST}
    changed = {
        name: {"x": -ROWS["b"][0][r], "labels": ROWS["b"][1]["labels"][r]} for name, r in splits.items()
    }
    import_features(path, "b", **changed, overwrite=True)
    assert fit(path, **options)["probe_key"][0] != first["probe_key"][0]


def test_columns_and_tables_of_targets_are_matched_member_by_member(cache):
    expected = ridge(stacked("x", TRAIN), stacked("age", TRAIN)).score(
        stacked("x", TEST), stacked("age", TEST)
    )
    assert fit(cache, datasets="a+b", target="age", l2=0.1)["score"][0] == pytest.approx(expected, abs=1e-5)
    ids = {"sample_id": np.r_[:400, :200], "split": ["train"] * 400 + ["test"] * 200}
    given = pl.concat(pl.DataFrame(ids | {"dataset": name, "years": ROWS[name][1]["age"]}) for name in "ba")
    table = fit(cache, datasets="a+b", targets=given.sample(fraction=1, shuffle=True, seed=0), l2=0.1)
    assert table["score"][0] == pytest.approx(expected, abs=1e-5)


def test_shots_are_of_the_union_and_shuffled_labels_teach_nothing(cache):
    assert fit(cache, datasets="a+b", shots=5, **RIDGE)["n_train"][0] == 15
    control = fit(cache, datasets="a+b", shuffle_labels=True, **RIDGE)
    assert control["score"][0] == pytest.approx(control["chance"][0], abs=0.08)


@pytest.mark.parametrize("memory", [None, "2MB"])
def test_members_may_differ_in_their_number_format_and_their_val_split(tmp_path, memory):
    random = np.random.default_rng(0)
    labels = np.arange(3000) % 2
    features = random.normal(size=(2, 3000, 64)) * [[[1]], [[5]]] + labels[:, None]
    path = tmp_path / "c.zarr"
    spans = {"train": slice(2500), "val": slice(2500, 2800), "test": slice(2800, None)}
    write(path, "a", features[0], labels, spans, store="uint8")
    write(path, "b", features[1], labels, {"train": slice(2800), "test": spans["test"]}, store="float16")
    table = fit(
        path, datasets="a+b", solver="mean-difference", memory=memory, out=tmp_path / "p.csv", export=True
    )
    a, b = map(open_cache(path).dataset, "ab")
    splits = [a.split("train"), b.split("train")]
    stored = np.vstack([split.features("x").read() for split in splits]).astype(float)
    difference = stored[1::2].mean(0) - stored[::2].mean(0)
    assert table["n_train"][0] == 5300
    np.testing.assert_allclose(
        load_probe(table).direction[0], difference / np.linalg.norm(difference), atol=1e-6
    )


@pytest.mark.long
def test_workers_give_the_same_table(cache):
    options = {"datasets": "a+b", "test_on": "a,c", **RIDGE}
    assert fit(cache, workers=2, **options).drop("seconds").equals(fit(cache, **options).drop("seconds"))


def test_under_folds_unrelated_members_keep_the_folds_that_they_have_alone(cache, tmp_path):
    table = fit(cache, datasets="a,b,a+b", folds=3, **RIDGE, out=tmp_path / "alone.csv")
    union = fit(cache, datasets="a+b", test_on="b", folds=3, **RIDGE, out=tmp_path / "p.csv")
    folds = {name: kept(table, row).folds for row, name in enumerate("ab")}
    np.testing.assert_array_equal(kept(union, 1).folds, folds["b"])
    predicted = np.zeros(600, int)
    for fold in range(3):
        trains = np.r_[folds["a"], folds["b"]] != fold
        model = ridge(stacked("x", slice(None))[trains], np.eye(3)[stacked("labels", slice(None))[trains]])
        predicted[folds["b"] == fold] = model.predict(ROWS["b"][0][folds["b"] == fold]).argmax(1)
    np.testing.assert_array_equal(kept(union, 1).predictions.predicted[0], predicted)
    wrong = np.flatnonzero(predicted != ROWS["b"][1]["labels"])
    expected = {("train", str(row)) if row < N_TRAIN else ("test", str(row - N_TRAIN)) for row in wrong}
    assert set(mistakes(union, test_on="b")["split", "sample_id"].rows()) == expected


# Leaks


def twins(path, noise, first_tested=(0, 100), **columns):
    """Two datasets with a row of each of 500 things, whose labels are random. Each tests 100 of them."""
    random = np.random.default_rng(0)
    looks = random.normal(size=(500, 8))
    labels = random.integers(2, size=500)
    for name, first in zip("ab", first_tested, strict=True):
        is_tested = np.isin(np.arange(500), np.arange(first, first + 100))
        features = looks + noise * random.normal(size=looks.shape)
        write(path, name, features, labels, {"train": ~is_tested, "test": is_tested}, **columns)
    return path


THINGS = np.arange(500)


@pytest.mark.parametrize(
    ("noise", "columns", "options"),
    [
        (0, {}, {}),
        (0.01, {"city": THINGS}, {"group": "city"}),
        (0.01, {"city": THINGS}, {"group": "city", "folds": "none"}),
        (0.01, {"patient_id": THINGS}, {}),
    ],
)
def test_what_one_member_holds_out_does_not_train_through_another(tmp_path, noise, columns, options):
    path = twins(tmp_path / "c.zarr", noise, **columns)
    with pytest.warns(TunnelprobeWarning, match=r"a\+b: 200 rows are not learnt from"):
        table = fit(path, datasets="a+b", test_on="a,b", **NEAREST, **options)
    assert table["n_train", "n_test", "folds"].rows() == [(600, 200, None), *[(600, 100, None)] * 2]
    assert table["score"].max() < 0.65
    assert table["val_score"].max() < 0.65

    folded = fit(path, datasets="a+b", test_on="a", **NEAREST, **options | {"folds": 4})
    assert folded["n_test"].to_list() == [1000, 500]
    assert folded["score"].max() < 0.6


def test_a_column_that_only_numbers_each_members_rows_is_no_group(tmp_path):
    table = fit(twins(tmp_path / "c.zarr", 0.01, id=THINGS), datasets="a+b", **NEAREST)
    assert table["n_train", "n_groups", "score"].row(0) == (800, None, 1)  # and so the twins do leak


def test_a_val_split_that_one_member_lacks_is_not_trained_on(tmp_path):
    """Here it is that member's own test split again, as where a source has only the one held-out split."""
    path = tmp_path / "c.zarr"
    write(path, "a", ROWS["a"][0], ROWS["a"][1]["labels"], {"train": TRAIN, "val": TEST, "test": TEST})
    write(path, "b", ROWS["b"][0], ROWS["b"][1]["labels"])
    union, on_a = fit(path, datasets="a+b", test_on="a", **NEAREST).iter_rows(named=True)
    assert (union["n_train"], union["n_test"], on_a["n_test"]) == (2 * N_TRAIN, 400, 200)
    assert "b has no val split" in union["caveats"]


@pytest.mark.parametrize("n_spared", [0, 3])
def test_val_is_set_aside_if_the_other_member_tests_on_its_groups(tmp_path, n_spared):
    path = tmp_path / "c.zarr"
    spans = {"train": slice(200), "val": slice(200, 400), "test": slice(400, 600)}
    patients = np.arange(600)
    swapped = np.r_[:200, 400:600, 200 : 400 - n_spared, 1000 : 1000 + n_spared]
    for name, patient in (("a", patients), ("b", swapped)):
        write(path, name, ROWS[name][0][:600], ROWS[name][1]["labels"][:600], spans, patient=patient)
    row = fit(path, datasets="a+b", group="patient", **RIDGE).row(0, named=True)
    assert "tests on most of the val rows of a, so rows of train are held out" in row["caveats"]
    assert row["val_score"] == pytest.approx(row["score"], abs=0.1)


def test_val_neither_trains_nor_repeats_test_through_another_member(tmp_path):
    features, columns = ROWS["a"]
    first, second, third, rest = slice(50), slice(50, 100), slice(100, 150), slice(150, None)
    path = tmp_path / "c.zarr"
    write(path, "a", features, columns["labels"], {"train": rest, "val": first, "test": second})
    spans = {"train": np.r_[:50, 300:600], "val": np.r_[50:100, 150:200], "test": third}
    write(path, "b", features, columns["labels"], spans)
    row = fit(path, datasets="a+b", **NEAREST).row(0, named=True)
    assert (row["n_train"], row["n_test"]) == (400 + 300, 100)
    val = np.r_[:50, 150:200]
    distances = ((features[val, None] - features[200:]) ** 2).sum(2)
    is_right = columns["labels"][200:][distances.argmin(1)] == columns["labels"][val]
    assert row["val_score"] == pytest.approx(is_right.mean())


def test_members_that_test_all_of_each_others_rows_need_folds(tmp_path):
    features, columns = ROWS["a"]
    write(tmp_path / "c.zarr", "a", features, columns["labels"])
    path = write(tmp_path / "c.zarr", "b", features, columns["labels"], {"train": TEST, "test": TRAIN})
    with pytest.raises(InputError, match=r"hold out so much of each other.* Give --folds 5"):
        fit(path, datasets="a+b")
    assert fit(path, datasets="a+b", folds=5, **RIDGE)["n_test"][0] == 1200


def test_a_member_without_the_column_has_no_groups_and_one_with_its_own_is_not_ignored(tmp_path):
    path = twins(tmp_path / "c.zarr", 0.01, patient_id=THINGS // 2)
    write(path, "plain", ROWS["c"][0][:, :8], ROWS["c"][1]["has_a"])
    assert fit(path, datasets="a+plain", group="patient_id", **RIDGE)["n_groups"][0] == 50 + 200
    write(path, "videos", ROWS["b"][0][:, :8], ROWS["b"][1]["has_a"], video=np.arange(600) // 4)
    with pytest.raises(InputError, match=r'videos has groups of "video", which a\+videos would not keep'):
        fit(path, datasets="a+videos")


@pytest.mark.parametrize(("first_tested", "is_shared"), [((0, 100), True), ((0, 0), False)])
def test_a_transfer_to_trained_groups_is_scored_whole_with_a_caveat(tmp_path, first_tested, is_shared):
    path = twins(tmp_path / "c.zarr", 0.01, first_tested, city=THINGS)
    row = fit(path, datasets="a", test_on="b", group="city", **NEAREST).row(1, named=True)
    assert row["n_test"] == 100
    assert ('100 of the 100 test rows have a "city" that' in (row["caveats"] or "")) == is_shared


# Names and classes


def test_a_name_may_hold_a_plus_and_a_term_may_be_a_glob(tmp_path):
    for name, (features, columns) in zip(
        ["c++", "go", "c+++go", "rust"], map(make_rows, range(4)), strict=True
    ):
        path = write(tmp_path / "c.zarr", name, features, columns["labels"])
    table = fit(path, datasets="c+++go,c++,rust+c++,go + r*,c+*", **RIDGE)
    expected = [("c++", 400), ("c+++go", 400), ("rust+c++", 800), ("go+rust", 800)]
    assert table["dataset", "n_train"].rows() == expected


def test_classes_are_matched_by_name_whatever_their_numbers(tmp_path):
    path = tmp_path / "c.zarr"
    features, columns = ROWS["a"]
    write(
        path,
        "a",
        features[::2],
        NAMES[columns["labels"]][::2],
        {"train": slice(200), "test": slice(200, None)},
    )
    more = np.where(np.arange(300) % 10, NAMES[columns["labels"]][1::2], "ape")  # which moves two numbers
    write(path, "b", features[1::2], more, {"train": slice(200), "test": slice(200, None)})
    with pytest.raises(InputError, match=r"differ in their classes .*a lacks .?ape") as error:
        fit(path, datasets="a+b")
    shared = re.search(r"--classes (\S+)\.", str(error.value))[1]
    table = fit(path, datasets="a+b", classes=shared, **RIDGE, out=tmp_path / "p.csv")
    rows = np.setdiff1d(np.arange(N_TRAIN), np.arange(1, N_TRAIN, 20))
    expected = ridge(features[rows], np.eye(3)[columns["labels"][rows]]).predict(features[TEST])
    assert load_probe(table).classes == list(NAMES)
    np.testing.assert_allclose(load_probe(table)(features[TEST]).detach(), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"datasets": "a+d"}, 'no dataset "d"'),
        ({"datasets": "a+"}, "plus with no dataset beside it"),
        ({"datasets": "a+a"}, "names only a"),
        ({"datasets": "a+c", "target": "age"}, 'c has no row with a "age"'),
        ({"datasets": "c", "test_on": "a+b"}, "Give a,b"),
    ],
)
def test_a_bad_union_is_named(cache, options, message):
    with pytest.raises(InputError, match=message):
        fit(cache, **options)


def test_lists_of_labels_must_have_the_same_ones_too(tmp_path):
    for name, dropped in (("a", "x"), ("b", "d")):
        features, columns = ROWS[name]
        tags = np.array([tags.replace(dropped, "").strip("|") for tags in columns["tags"]])
        path = write(tmp_path / "c.zarr", name, features, columns["labels"], tags=tags)
    with pytest.raises(InputError, match=r"b lacks .?d.* --classes a,b,c\."):
        fit(path, datasets="a+b", target="tags")
    assert fit(path, datasets="a+b", target="tags", classes="a,b,c", **RIDGE)["n_classes"][0] == 3


def test_members_must_share_a_cache(cache, tmp_path):
    other = write(tmp_path / "other.zarr", "d", ROWS["a"][0], ROWS["a"][1]["labels"])
    with pytest.raises(InputError, match="no cache has all of these"):
        fit([cache, other], datasets="a+d")
    assert fit([cache, other], datasets="a+b", **RIDGE)["backbone"].to_list() == ["c"]


# From texts to predictions


@pytest.fixture(scope="module")
def statements(tmp_path_factory):
    """A tiny model, and two tables that say the same of 60 cities, in other words and with other labels."""
    folder = tmp_path_factory.mktemp("statements")
    model = saved(text_model("llama"), folder / "model")
    for name, verb, labels in (("said", "is", ["1", "0"]), ("told", "leaves", ["True", "False"])):
        rows = []
        for city in range(60):
            subject = f"{WORDS[city % 10]} {WORDS[city // 10]}"
            places = ["coast", "bridge"] if city else ["bridge", "coast"]  # so that there are mistakes
            for place, label in zip(places, labels, strict=True):
                rows.append(
                    {"text": f"{subject} {verb} {place}", "label": label, "city": city, "town": city // 2}
                )
        pl.DataFrame(rows).write_csv(folder / f"{name}.csv")
    return folder, model


def test_small_members_are_tested_whole_and_their_probe_is_served(statements, tmp_path):
    folder, model = statements
    path = tmp_path / "c.zarr"
    for name, group in (("said", "city"), ("told", "town")):
        extract(model, {name: folder / f"{name}.csv"}, path, group=group, layers="layers.0", pool="last")
    options = {"datasets": "said+told", "test_on": "said", "solver": "mean-difference"}
    table = fit(path, **options, out=tmp_path / "p.csv")
    assert table["n_test", "folds", "n_groups"].rows() == [(240, 5, 30), (120, 5, 30)]
    assert table["test_rows"][1] == fit(path, datasets="said", **RIDGE)["test_rows"][0]

    texts = pl.read_csv(folder / "said.csv")["text"].to_list()
    found = predict(table, texts, scores=True)
    margins = load_probe(table)(embed(path, texts, layer="layers.0")).detach()[:, 1]
    np.testing.assert_allclose(found["score_1"], margins, atol=1e-5)
    assert found["prediction"].to_list() == ["1" if text.endswith("coast") else "0" for text in texts]
    assert found["confidence"].count() == 0

    write_report(tmp_path / "p.csv", tmp_path / "report.html", data={"told": folder / "told.csv"})
    page = (tmp_path / "report.html").read_text()
    assert re.search(r"<blockquote[^>]*>\w+ \w+ leaves \w+</blockquote>", page)
    assert "not shown" not in page


@pytest.mark.long
def test_a_study_fits_a_union_and_exports_it_and_repeats_only_what_changed(statements, tmp_path):
    folder, model = statements
    study = f"""
        [datasets]
        said = "{folder}/said.csv"
        told = "{folder}/told.csv"
        [[backbones]]
        name = "tiny"
        model = "{model}"
        [[fit]]
        datasets = ["said", "said+told"]
        test_on = ["said", "told"]
        group = "city"
        solver = "mean-difference"
    """
    (tmp_path / "study.toml").write_text(study)
    assert run_study(tmp_path / "study.toml", tmp_path / "out")["error"].drop_nulls().to_list() == []
    assert set(pl.read_csv(tmp_path / "out/metrics.csv")["dataset", "test_on"].rows()) == {
        *(("said", None), ("said", "told")),
        *(("said+told", None), ("said+told", "said"), ("said+told", "told")),
    }
    export(tmp_path / "out/probes.parquet", tmp_path / "exported", dataset="said+told")
    assert torch.export.load(tmp_path / "exported/model.pt2")

    def pending(text):
        (tmp_path / "study.toml").write_text(text)
        jobs = run_study(tmp_path / "study.toml", tmp_path / "out", dry_run=True)
        return set(jobs.filter(pl.col("status") != "done", kind="fit")["dataset"])

    untested = study.replace('test_on = ["said", "told"]', "")
    assert pending(study) == set()
    (tmp_path / "study.toml").write_text(untested)
    run_study(tmp_path / "study.toml", tmp_path / "out")
    fewer = untested.replace(f'"{folder}/told.csv"', f'{{ source = "{folder}/told.csv", per_class = 20 }}')
    assert pending(fewer) == {"said+told"}
