from types import SimpleNamespace

import pytest
from served import make_photos

from tunnelprobe import extract


@pytest.fixture(scope="package")
def photos(tmp_path_factory):
    """A cache that no test changes, the folder of its test images, and their rows of the manifest."""
    folder = tmp_path_factory.mktemp("photos")
    test, cache = make_photos(folder), folder / "net.zarr"
    options = {"random_init": True, "size": 16, "store": "float32", "layers": "layer1.1,layer2.1,layer4.1"}
    extract("paper:resnet-18,width=0.1", {"photos": folder / "photos.csv"}, cache, loader="torch", **options)
    return SimpleNamespace(cache=cache, folder=folder / "test", test=test)
