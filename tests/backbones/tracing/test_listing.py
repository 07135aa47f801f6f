import pytest
from tapping import small_resnet

from tunnelprobe import InputError, list_layers


def test_resnet_18_is_listed_without_its_weights(monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail("a download"))
    table = list_layers("timm:resnet18.a1_in1k", size=64, images=1000)
    assert table["n_features"].to_list() == [256] * 3 + [512] * 2 + [1024] * 2 + [2048] * 2
    assert table.row(0) == (1, "act1", "64×32×32", "CHW", "grid:2", 256, False, 512_000, "images", None, None)
    assert table.filter("is_last")["layer"].to_list() == ["layer4.1"]


def test_the_size_follows_the_storage_type():
    sizes = [
        list_layers(small_resnet(), size=32, layers="act1", store=store, images=1)
        for store in ("uint8", "float32")
    ]
    assert [table["cache_bytes"].item() for table in sizes] == [256, 1024]
    with pytest.raises(InputError, match="--store int4"):
        list_layers(small_resnet(), store="int4")
