import numpy as np
import pytest
import torch
import zarr
from small_extractions import Net, make_images, run

from tunnelprobe import InputError, embed, extract
from tunnelprobe.backbones.paper import build_paper_model


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (
            "paper:resnet-18,width=0.1",
            {"size": 20, "crop_pct": 0.7, "pool": "max", "layers": "auto,fc@input"},
        ),
        (
            "paper:resnet-18,width=0.1",
            {"size": 32, "protocol": "paper", "layers": "conv1@input,layer4.1.conv2"},
        ),
        ("paper:vit-t,width=0.25,depth=2", {"size": 16, "protocol": "paper"}),
        ("paper:vit-t,width=0.25,depth=2", {"size": 16}),
    ],
)
def test_new_images_get_the_features_that_extract_gives(tmp_path, model, options):
    images, cache = make_images(tmp_path / "images", train=2, test=2), tmp_path / "c.zarr"
    torch.save(build_paper_model(model).state_dict(), weights := tmp_path / "weights.pt")
    extract(model, {"cifar10": images}, cache, weights=weights, store="float32", loader="torch", **options)
    stored = zarr.open_group(cache, mode="r")
    files = [images / name for name in stored["cifar10/test/sample_ids"][:]]
    for layer in {stored.attrs["layers"][index] for index in (0, -2, -1)}:
        found = embed(cache, files, layer=layer, weights=weights)
        np.testing.assert_allclose(found, stored[f"cifar10/test/features/{layer}"][:], rtol=1e-3, atol=1e-4)


def test_another_backbone_and_an_unreadable_image_are_refused(tmp_path):
    images, cache = make_images(tmp_path / "images"), tmp_path / "c.zarr"
    run(images, cache)
    assert embed(cache, images / "test/ant/00.bmp", layer="first", model=Net()).shape == (1, 16)
    with pytest.raises(InputError, match="not the backbone that made"):
        embed(cache, images / "test/ant/00.bmp", layer="first", model=Net(seed=1))
    with pytest.raises(InputError, match=r"Cannot read .*none\.png"):
        embed(cache, [images / "test/ant/00.bmp", "none.png"], layer="first", model=Net())
