"""What surrounds `extract` works for texts and clips as it does for images."""

import logging
import warnings

import numpy as np
import polars as pl
import pytest
import soundfile
from sequence_models import clip_folders, saved, sentences, sound_model, stored, text_model, tokenizer

import tunnelprobe
from tunnelprobe.errors import CacheError, InputError, TunnelprobeWarning

ROWS = sentences(300)
FLOAT32 = {"store": "float32", "device": "cpu"}


def table(path, rows=ROWS):
    splits = ["test" if row % 5 == 4 else "train" for row in range(len(rows))]
    pl.DataFrame(rows, ["text", "label"], orient="row").with_columns(split=pl.Series(splits)).write_csv(path)
    return path


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """By noun: a model, a source and their cache."""
    root = tmp_path_factory.mktemp("sequences")
    found = {
        "texts": (saved(text_model(), root / "reader"), table(root / "t.csv"), root / "t.zarr"),
        "clips": (saved(sound_model(), root / "listener"), clip_folders(root / "clips"), root / "s.zarr"),
    }
    for model, source, cache in found.values():
        tunnelprobe.extract(model, {"d": source}, cache, **FLOAT32)
    return found


def test_the_cache_keeps_the_order_of_the_source(made):
    assert stored(made["texts"][2])[1] == [f"t.csv/{row}" for row in range(300) if row % 5 != 4]


@pytest.mark.parametrize("noun", ["texts", "clips"])
def test_layers_a_dry_run_and_progress_name_the_inputs(noun, made, tmp_path, caplog):
    model, source, _ = made[noun]
    layers = tunnelprobe.list_layers(model)
    assert layers.select("shape", "pooling", "inputs").rows() == [("T×16", "mean", noun)] * 3
    with caplog.at_level(logging.INFO):
        tunnelprobe.extract(model, {"d": source}, tmp_path / "c.zarr", dry_run=True)
    assert f"input: {noun}" in caplog.text
    assert "image" not in caplog.text
    assert (tmp_path / "c.inputs.png").is_file()
    events = []
    tunnelprobe.extract(model, {"d": source}, tmp_path / "c.zarr", progress=events.append)
    assert {event.unit for event in events} == {noun}


def test_embed_gives_the_stored_rows_of_texts(made, tmp_path):
    _, source, cache = made["texts"]
    texts, exact = [text for text, _ in ROWS[:4]], stored(cache)[0][:4, 1]
    for row, text in enumerate(texts):
        (tmp_path / f"{row}.txt").write_text(text + "\n")
    for given in (texts, source, tmp_path, str(tmp_path), sorted(map(str, tmp_path.iterdir()))):
        found = tunnelprobe.embed(cache, given, layer="encoder.layer.0")
        np.testing.assert_allclose(found[:4], exact, atol=1e-5)
    with pytest.warns(TunnelprobeWarning, match="1 of 2 texts are longer than 40 tokens"):
        tunnelprobe.embed(cache, [".", "a " * 50], layer="embeddings")
    with pytest.raises(InputError, match=r"made with another tokenizer. Give that one as --tokenizer"):
        tunnelprobe.embed(cache, texts, layer="embeddings", tokenizer=tokenizer(["a", "b"]))


def test_embed_gives_the_stored_rows_of_clips(made):
    _, source, cache = made["clips"]
    exact, ids = stored(cache)
    samples = [{"array": soundfile.read(source / one)[0], "sampling_rate": 16000} for one in ids]
    for given in (source / "train", [source / one for one in ids], samples):
        np.testing.assert_allclose(
            tunnelprobe.embed(cache, given, layer="encoder.layers.1"), exact[:, 2], atol=1e-5
        )


def test_a_stopped_run_resumes_to_the_same_cache_and_a_changed_text_is_noticed(made, tmp_path):
    model, _, _ = made["texts"]
    rows = sentences(1500)  # which fill several shards
    source, cache, whole = table(tmp_path / "t.csv", rows), tmp_path / "c.zarr", tmp_path / "whole.zarr"
    tunnelprobe.extract(model, {"d": source}, whole, **FLOAT32)

    def stop(event):
        if event.done > 600:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tunnelprobe.extract(model, {"d": source}, cache, progress=stop, **FLOAT32)
    assert 0 < tunnelprobe.extract(model, {"d": source}, cache, **FLOAT32)["n_computed"][0] < 1200
    np.testing.assert_array_equal(stored(cache)[0], stored(whole)[0])
    table(source, [*rows[:200], (rows[200][0][::-1], "a"), *rows[201:]])
    with pytest.raises(CacheError, match=r"The texts of .* have changed .* data row 201 of"):
        tunnelprobe.extract(model, {"d": source}, cache, **FLOAT32)


def test_an_empty_text_stops_the_run_or_is_left_out(made, tmp_path):
    model, _, whole = made["texts"]
    data = {"d": table(tmp_path / "t.csv", [ROWS[0], ("", "b"), *ROWS[2:]])}
    with pytest.raises(InputError, match=r"data row 2 of .*: it is empty. .* skip to leave such texts out"):
        tunnelprobe.extract(model, data, tmp_path / "c.zarr", **FLOAT32)
    with pytest.warns(TunnelprobeWarning, match="leaves out 1 of its texts"):
        tunnelprobe.extract(model, data, tmp_path / "c.zarr", on_error="skip", **FLOAT32)
    np.testing.assert_allclose(stored(tmp_path / "c.zarr")[0], np.delete(stored(whole)[0], 1, 0), atol=1e-5)


@pytest.mark.parametrize("noun", ["texts", pytest.param("clips", marks=pytest.mark.slow)])
@pytest.mark.long
def test_workers_make_the_same_cache(noun, made, tmp_path):
    model, source, whole = made[noun]
    tunnelprobe.extract(model, {"d": source}, tmp_path / "c.zarr", workers=1, **FLOAT32)
    np.testing.assert_allclose(stored(tmp_path / "c.zarr")[0], stored(whole)[0], atol=1e-5)


def test_a_study_probes_texts_and_clips(made, tmp_path):
    lines = []
    for noun, (model, source, _) in made.items():
        lines += [f"[datasets.{noun}]", f'source = "{source}"']
        lines += ["[[backbones]]", f'name = "{noun}"', f'model = "{model}"', f'ood = ["{noun}"]']
    (tmp_path / "study.toml").write_text("\n".join(lines))
    with warnings.catch_warnings(action="ignore"):
        tunnelprobe.run_study(tmp_path / "study.toml", out=tmp_path / "out")
        alone = tunnelprobe.fit(made["texts"][2])
    probes = pl.read_parquet(tmp_path / "out/probes.parquet")
    assert probes.group_by("dataset").len().sort("dataset").rows() == [("clips", 3), ("texts", 3)]
    np.testing.assert_allclose(probes.filter(dataset="texts")["accuracy"], alone["accuracy"], atol=0.04)
