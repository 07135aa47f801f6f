import polars as pl
import pytest
from sequence_models import saved, sentences, text_model

from tunnelprobe import InputError
from tunnelprobe.bench.extraction.run import bench_extract


def test_every_timed_method_computes_the_same_features_of_texts(tmp_path):
    pl.DataFrame(sentences(60), ["text", "label"], orient="row").write_csv(tmp_path / "t.csv")
    table = bench_extract(texts=tmp_path / "t.csv", model=saved(text_model(), tmp_path / "m"), device="cpu")
    in_order, *by_length, ours = table["error"]
    assert in_order == 0
    assert max(by_length) < 1e-5 < ours < 1e-3  # stored as float16
    assert table["speedup"][0] == table["over_sorted"][1:-1].max() == 1


def test_in_half_precision_the_methods_agree_to_its_rounding(tmp_path):
    pl.DataFrame(sentences(60), ["text", "label"], orient="row").write_csv(tmp_path / "t.csv")
    model = saved(text_model(), tmp_path / "m")
    table = bench_extract(texts=tmp_path / "t.csv", model=model, precision="bfloat16", device="cpu")
    assert set(table["precision"]) == {"bfloat16"}
    assert table["error"].max() < 0.05


def test_a_precision_is_refused_for_images():
    with pytest.raises(InputError, match="--precision goes with --texts"):
        bench_extract(images="photos", precision="bfloat16")


@pytest.mark.parametrize("option", [{"size": 32}, {"n_images": 8}, {"layers": "auto"}, {"images": "photos"}])
def test_an_option_for_images_is_refused(option):
    with pytest.raises(InputError, match="--texts goes with --model, --precision and --device"):
        bench_extract(texts="t.csv", **option)
