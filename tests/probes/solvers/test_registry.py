import pytest
import torch
from probe_problems import make_data

from tunnelprobe import fit


def test_the_paper_protocol_means_adamw_and_euclidean_neighbours(tmp_path):
    cache = make_data().write(tmp_path / "c.zarr")
    assert fit(cache, protocol="paper", epochs=1)["solver"][0] == "adamw"
    assert fit(cache, protocol="paper", solver="knn")["settings"][0] == "metric=euclidean neighbors=1"


@pytest.mark.parametrize("solver", ["logistic", "ridge", "knn", "adamw", "mean-difference"])
def test_torchs_default_type_changes_nothing(tmp_path, solver):
    cache = make_data().write(tmp_path / "c.zarr")
    expected = fit(cache, solver=solver).drop("seconds")
    torch.set_default_dtype(torch.float64)
    try:
        assert fit(cache, solver=solver).drop("seconds").equals(expected)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
