"""True and false statements in SmolLM2, against figures made with transformers and scikit-learn alone."""

import polars as pl
import pytest

import tunnelprobe

pytestmark = [pytest.mark.slow, pytest.mark.pretrained, pytest.mark.filterwarnings("ignore")]

DEPTHS = [6, 11, 16, 21, 26]  # after blocks 5, 10, 15, 20 and 25


@pytest.fixture(scope="module")
def cache(reference_data, tmp_path_factory):
    """Every fifth city, in alphabetical order, is held out. Every negated statement is tested."""
    source = reference_data("statements.tar.gz")
    folder = tmp_path_factory.mktemp("statements")
    cities = pl.read_csv(source / "cities.csv")
    is_held_out = pl.col("city").is_in(cities["city"].unique().sort().gather_every(5).to_list())
    split = pl.when(is_held_out).then(pl.lit("test")).otherwise(pl.lit("train"))
    cities.with_columns(split=split).write_csv(folder / "cities.csv")
    negated = pl.read_csv(source / "neg_cities.csv").with_columns(split=pl.lit("test"))
    unused = cities.head(4).with_columns(split=pl.lit("train"))  # a dataset must have some training rows
    pl.concat([unused, negated]).write_csv(folder / "neg_cities.csv")
    data = {name: folder / f"{name}.csv" for name in ("cities", "neg_cities")}
    model = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
    tunnelprobe.extract(model, data, folder / "c.zarr", input_column="statement", pool="last")
    return folder / "c.zarr"


def curve(probes):
    return probes.filter(pl.col("layer_index").is_in(DEPTHS)).sort("layer_index")["auroc"].to_list()


def test_logistic_probes_find_truth_in_the_middle_and_are_inverted_by_a_negation(cache):
    probes = tunnelprobe.fit(cache, datasets="cities", test_on="neg_cities", l2=[0.01], score="auroc")
    own = probes.filter(pl.col("test_on").is_null())
    negated = probes.filter(test_on="neg_cities")
    assert curve(own) == pytest.approx([0.71, 0.92, 0.96, 0.96, 0.94], abs=0.02)
    assert curve(negated) == pytest.approx([0.29, 0.11, 0.06, 0.06, 0.04], abs=0.02)
    assert tunnelprobe.metrics(probes).filter(test_on="neg_cities")["verdict"].item() == "below chance"


def test_the_difference_of_the_means_finds_it_later(cache):
    probes = tunnelprobe.fit(cache, datasets="cities", solver="mean-difference", score="auroc")
    assert curve(probes) == pytest.approx([0.52, 0.66, 0.94, 0.93, 0.90], abs=0.02)
