"""Every source but class folders. Each is built from the same images, and must give them back."""

import gzip
import io
import json
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from image_files import LOADERS, encoded, loaded, mean_error, picture, tolerance, transformed, write_images
from scipy.io import savemat

from tunnelprobe.data import limits, parquet
from tunnelprobe.data.channels import EIGHT_BIT_RGB
from tunnelprobe.data.decoding import decode_pixels
from tunnelprobe.data.preprocessing import paper_preprocessing
from tunnelprobe.data.sources import open_dataset
from tunnelprobe.errors import InputError, TunnelprobeWarning

ROWS = {"train": range(10), "test": range(10, 14)}
LABELS = [2, 0, 1, 1, 0, 2, 2, 1, 0, 0, 1, 2, 2, 1]
NAMES = ["pug", "cat", "great_dane"]


def pixels(rows, side=32):
    return np.stack([np.asarray(picture(row, side, side)) for row in rows])


def labels(rows):
    return [LABELS[row] for row in rows]


def png(row):
    return encoded(picture(row, 32, 32))


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_tar(path, files):
    with tarfile.open(put(path, b""), "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def cifar_batch(rows, key, protocol):
    data = pixels(rows).transpose(0, 3, 1, 2).reshape(len(rows), -1).copy()
    return pickle.dumps({"data": data, key: labels(rows)}, protocol)


def cifar10(root):
    folder = root / "cifar-10-batches-py"
    for n, protocol in enumerate([2, 2, 3, 4, 5]):
        put(folder / f"data_batch_{n + 1}", cifar_batch([2 * n, 2 * n + 1], "labels", protocol))
    put(folder / "test_batch", cifar_batch(ROWS["test"], "labels", 2))
    put(folder / "batches.meta", pickle.dumps({"label_names": NAMES}))
    return root


def cifar100(root):
    for split, rows in ROWS.items():
        put(root / "cifar-100-python" / split, cifar_batch(rows, "fine_labels", 2))
    return put(root / "cifar-100-python/meta", pickle.dumps({"fine_label_names": NAMES})).parent


def stl10(root):
    for split, rows in ROWS.items():
        put(root / f"stl10_binary/{split}_X.bin", pixels(rows, 96).transpose(0, 3, 2, 1).tobytes())
        put(root / f"stl10_binary/{split}_y.bin", bytes(label + 1 for label in labels(rows)))
    put(root / "stl10_binary/class_names.txt", "\n".join(NAMES))
    return root


def flowers(root):
    for row in range(16):
        put(root / f"flowers-102/jpg/image_{row + 1:05d}.jpg", png(row))
    savemat(root / "flowers-102/imagelabels.mat", {"labels": np.array([*LABELS, 0, 1], np.uint8) + 1})
    savemat(
        root / "flowers-102/setid.mat", {"trnid": range(1, 11), "tstid": range(11, 15), "valid": [15, 16]}
    )
    return root


def aircraft(root):
    folder = root / "fgvc-aircraft-2013b/data"
    for name, rows in zip(["trainval", "test"], ROWS.values(), strict=True):
        put(folder / f"images_variant_{name}.txt", "".join(f"{r:07d} {NAMES[LABELS[r]]} 4/5\n" for r in rows))
        for row in rows:
            put(folder / f"images/{row:07d}.jpg", png(row))
    put(folder / "variants.txt", "".join(f"{name} 4/5\n" for name in NAMES))
    return root


def pets(root):
    for name, rows in zip(["trainval", "test"], ROWS.values(), strict=True):
        lines = [f"{NAMES[LABELS[row]]}_{row} {LABELS[row] + 1} 1 1\n" for row in rows]
        put(root / f"oxford-iiit-pet/annotations/{name}.txt", "".join(lines))
        for row in rows:
            put(root / f"oxford-iiit-pet/images/{NAMES[LABELS[row]]}_{row}.jpg", png(row))
    return root


def idx(root):
    for prefix, rows in zip(["train", "t10k"], ROWS.values(), strict=True):
        images = struct.pack(">4I", 0x803, len(rows), 32, 32) + pixels(rows)[..., 0].tobytes()
        put(root / f"MNIST/raw/{prefix}-images-idx3-ubyte.gz", gzip.compress(images))
        put(
            root / f"MNIST/raw/{prefix}-labels-idx1-ubyte",
            struct.pack(">2I", 0x801, len(rows)) + bytes(labels(rows)),
        )
    put(root / "MNIST/raw/t10k-images-idx3-ubyte", images)
    put(
        root / "MNIST/raw/train-images-idx3-ubyte",
        gzip.decompress((root / "MNIST/raw/train-images-idx3-ubyte.gz").read_bytes()),
    )
    return root


def keras_npz(root):
    arrays = {f"x_{s}": pixels(rows) for s, rows in ROWS.items()}
    np.savez_compressed(
        root / "a.npz", **arrays, **{f"y_{s}": np.c_[labels(rows)] for s, rows in ROWS.items()}
    )
    return root / "a.npz"


def float_npz_per_split(root):
    for split, rows in ROWS.items():
        images = pixels(rows).transpose(0, 3, 1, 2) / 255
        np.savez(root / f"{split}.npz", images=images, labels=np.array(NAMES)[labels(rows)])
    return root


def webdataset(root):
    for name, rows in {"train-0.tar": range(6), "train-1.tar": range(6, 10)}.items():
        samples = [{f"./{99 - r}.png": png(r), f"./{99 - r}.cls": b"%d\n" % LABELS[r]} for r in rows]
        write_tar(root / name, {name: content for sample in samples for name, content in sample.items()})
    files = {f"{r}.json": json.dumps({"label": LABELS[r]}).encode() for r in ROWS["test"]}
    write_tar(root / "val/0.tar", files | {f"{r}.jpg": png(r) for r in ROWS["test"]})
    return root


def write_parquet(path, rows, values):
    table = pl.DataFrame({"img": [{"bytes": png(row), "path": None} for row in rows], "label": values})
    info = {"info": {"features": {"label": {"names": NAMES, "_type": "ClassLabel"}}}}
    table.write_parquet(put(path, b""), row_group_size=3, metadata={"huggingface": json.dumps(info)})
    return path


def hugging_face(root):
    for name, rows in {
        "train-00000-of-00002": range(7),
        "train-00001-of-00002": range(7, 10),
        "validation-0": ROWS["test"],
    }.items():
        write_parquet(root / f"data/{name}.parquet", rows, labels(rows))
    write_parquet(root / "data/test-0.parquet", range(2), [-1, -1])
    put(root / "figures/samples.png", png(0))
    return root


def manifest_table(root):
    rows = [(f"images/{row}.png", NAMES[LABELS[row]], split) for split, rows in ROWS.items() for row in rows]
    for row, (path, _, _) in enumerate(rows):
        put(root / path, png(row))
    return pl.DataFrame(rows, ["path", "label", "split"], orient="row")


def csv_manifest(root):
    manifest_table(root).write_csv(root / "list.csv")
    return root / "list.csv"


def parquet_manifest(root):
    table = manifest_table(root).with_columns(label=pl.Series(LABELS), path=f"{root}/" + pl.col("path"))
    table.write_parquet(put(root / "lists/list.parquet", b""))
    return root / "lists/list.parquet"


def windows_manifest(root):
    rows = [
        f" {path};{label} ;{split.title()}".replace("/", "\\")
        for path, label, split in manifest_table(root).rows()
    ]
    return put(
        root / "list.csv", "\r\n".join(["My images", "", "Path; LABEL ;Split", *rows]).encode("utf-16")
    )


def tensor_datasets(root):
    return {
        split: torch.utils.data.TensorDataset(
            torch.tensor(pixels(rows) / 255).permute(0, 3, 1, 2), torch.tensor(labels(rows))
        )
        for split, rows in ROWS.items()
    }


def lists_of_records(root):
    return {
        s: [{"image": picture(r, 32, 32), "label": NAMES[LABELS[r]]} for r in rows]
        for s, rows in ROWS.items()
    }


NUMBERS = ["0", "1", "2"]
SOURCES = {
    cifar10: NAMES, cifar100: NAMES, stl10: NAMES, flowers: ["1", "2", "3"], pets: NAMES,
    aircraft: [f"{name} 4/5" for name in NAMES], idx: NUMBERS, keras_npz: NUMBERS, float_npz_per_split: NAMES,
    webdataset: NUMBERS, hugging_face: NAMES, csv_manifest: NAMES, parquet_manifest: NUMBERS,
    windows_manifest: NAMES, tensor_datasets: NUMBERS, lists_of_records: NAMES,
}  # fmt: skip


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("build", SOURCES)
def test_each_source_gives_back_its_images_and_labels_in_place(tmp_path, build, loader, monkeypatch):
    monkeypatch.setattr(parquet, "_BLOCK_BYTES", 5000)
    source, recipe = build(tmp_path), paper_preprocessing(32)
    files = set(tmp_path.rglob("*"))
    dataset = open_dataset(source)
    for name, rows in ROWS.items():
        split = pickle.loads(pickle.dumps(dataset.splits[name]))
        assert [dataset.classes[label] for label in split.labels] == [SOURCES[build][n] for n in labels(rows)]
        assert len(set(split.ids)) == len(rows)
        assert (split.listing_fingerprint, split.stamp(1, 9)) == (
            dataset.splits[name].listing_fingerprint,
            dataset.splits[name].stamp(1, 9),
        )
        for row, found in zip(rows, loaded(split, recipe, loader), strict=True):
            image = picture(row, *[96 if build is stl10 else 32] * 2)
            image = image.getchannel(0).convert("RGB") if build is idx else image
            assert mean_error(found, transformed(image, recipe)) < tolerance(loader)
    assert set(tmp_path.rglob("*")) == files


@pytest.mark.parametrize(
    ("build", "name", "options"),
    [
        (cifar10, "CIFAR10", {}),
        (cifar100, "CIFAR100", {}),
        (stl10, "STL10", {}),
        (flowers, "Flowers102", {}),
        (aircraft, "FGVCAircraft", {"split": "trainval"}),
        (pets, "OxfordIIITPet", {}),
        (idx, "MNIST", {}),
    ],
)
def test_layouts_equal_torchvisions_readers(tmp_path, monkeypatch, build, name, options):
    from torchvision import datasets

    build(tmp_path)
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *arguments: True)  # the published checksums
    monkeypatch.setattr(getattr(datasets, name), "_check_integrity", lambda self: True, raising=False)
    reference = getattr(datasets, name)(tmp_path, **options)
    for dataset in (open_dataset(tmp_path), open_dataset({"train": reference, "test": reference})):
        split = dataset.splits["train"]
        assert split.labels.tolist() == [label for _, label in reference]
        for row, (image, _) in enumerate(reference):
            content = EIGHT_BIT_RGB.content(split.read(row), "")
            assert np.array_equal(decode_pixels(content), image.convert("RGB"))


def test_the_papers_protocol_tests_flowers_on_val(tmp_path):
    assert (
        open_dataset(flowers(tmp_path), protocol="paper").splits["test"].ids
        == open_dataset(tmp_path).splits["val"].ids
    )


def test_fashion_mnist():
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    splits = open_dataset(folder).splits
    assert [np.bincount(split.labels).tolist() for split in splits.values()] == [[6000] * 10, [1000] * 10]
    assert (
        splits["test"].read(9999).tobytes()
        == gzip.decompress((folder / "t10k-images-idx3-ubyte.gz").read_bytes())[-784:]
    )


CLASS_FOLDERS = {f"pets/{s}/{NAMES[LABELS[r]]}/{r}.png": png(r) for s, rows in ROWS.items() for r in rows}


@pytest.mark.parametrize(
    ("write", "name"), [(write_tar, "a.tar"), (write_tar, "a.tar.gz"), (write_zip, "a.zip")]
)
def test_an_archive_of_class_folders_equals_the_folders(tmp_path, write, name):
    for path, content in CLASS_FOLDERS.items():
        put(tmp_path / path, content)
    archive = write(tmp_path / name, CLASS_FOLDERS | {"__MACOSX/pets/train/cat/._1.png": b""})
    packed, unpacked = (open_dataset(source).splits["train"] for source in (archive, tmp_path / "pets"))
    assert packed.listing_fingerprint == unpacked.listing_fingerprint
    assert [packed.read(row) for row in range(10)] == [unpacked.read(row) for row in range(10)]
    assert pickle.loads(pickle.dumps(packed)).read(3) == unpacked.read(3)


def test_one_folder_for_each_split(tmp_path):
    write_images(tmp_path, ["old/a/0.png", "old/b/0.png", "new/b/0.png"])
    assert open_dataset({"train": tmp_path / "old", "val": tmp_path / "new"}).splits[
        "test"
    ].labels.tolist() == [1]


@pytest.mark.parametrize(("write", "name"), [(write_tar, "a.tar"), (write_zip, "a.zip")])
def test_member_names_never_become_paths(tmp_path, monkeypatch, write, name):
    (tmp_path / "in/side").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "in/side")
    archive = write(
        Path(name), {f"../{c}/{n}.png": png(n) for c in "ab" for n in (0, 1)} | {f"{tmp_path}/x.txt": b""}
    )
    files = set(tmp_path.rglob("*"))
    dataset = open_dataset(archive)
    assert (dataset.classes, len(loaded(dataset.splits["train"], paper_preprocessing(8)))) == (("a", "b"), 2)
    assert set(tmp_path.rglob("*")) == files


def test_a_link_in_a_tar_is_not_followed(tmp_path):
    with tarfile.open(write_tar(tmp_path / "a.tar", CLASS_FOLDERS), "a") as archive:
        link = tarfile.TarInfo("pets/train/cat/link.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(put(tmp_path / "outside.png", png(0)))
        archive.addfile(link)
    with pytest.raises(InputError, match=r"link\.png is a link"):
        open_dataset(tmp_path / "a.tar")


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


def test_pickles_cannot_run_code(tmp_path):
    payload = MakesAFolder(tmp_path / "ran")
    put(cifar100(tmp_path) / "train", pickle.dumps({"data": payload}))
    with pytest.raises(InputError, match="only plain data is read"):
        open_dataset(tmp_path)
    np.savez(tmp_path / "a.npz", images=pixels([0]), labels=np.array([payload]))
    with pytest.raises(InputError, match="never unpickled"):
        open_dataset(tmp_path / "a.npz")
    assert not payload.path.exists()


@pytest.mark.parametrize(("write", "name"), [(write_tar, "a.tar.gz"), (write_zip, "a.zip")])
def test_archives_past_a_limit_are_refused(tmp_path, monkeypatch, write, name):
    archive = write(tmp_path / name, CLASS_FOLDERS | {"zeros": bytes(20_000_000)})
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_MEMBERS", 10)
        with pytest.raises(InputError, match="over 10 members"):
            open_dataset(archive)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100_000)
    with pytest.raises(InputError, match="limit of 200 times"):
        open_dataset(archive)


def test_headers_that_claim_huge_sizes_are_refused_unread(tmp_path):
    header = tarfile.TarInfo("pax")
    header.type, header.size = tarfile.XHDTYPE, 2**32
    with pytest.raises(InputError, match="a header claims"):
        open_dataset(put(tmp_path / "a.tar", header.tobuf()))
    put(idx(tmp_path) / "MNIST/raw/train-images-idx3-ubyte", struct.pack(">4I", 0x803, 10, 10**6, 10**6))
    with pytest.raises(InputError, match="The limits are"):
        open_dataset(tmp_path / "MNIST")


@pytest.mark.parametrize(
    ("build", "file"),
    [
        (cifar10, "cifar-10-batches-py/data_batch_3"),
        (stl10, "stl10_binary/test_X.bin"),
        (flowers, "flowers-102/setid.mat"),
        (idx, "MNIST/raw/train-images-idx3-ubyte"),
        (keras_npz, "a.npz"),
        (webdataset, "train-0.tar"),
        (hugging_face, "data/validation-0.parquet"),
    ],
)
@pytest.mark.parametrize("kept", [0, 0.01, 0.1, 0.4, 0.5])
def test_a_file_cut_short_is_named_and_never_a_smaller_dataset(tmp_path, build, file, kept):
    source, content = build(tmp_path), (tmp_path / file).read_bytes()
    put(tmp_path / file, content[: int(kept * len(content))])
    with pytest.raises(InputError, match=Path(file).name):
        loaded(open_dataset(source).splits["train"], paper_preprocessing(8))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,class\n0.png,a", 'no column "label"'),
        ("path,label\n0.png,a\n1.png,", "row 2 has no label"),
        ("path,label,split\n0.png,a,train\n1.png,b,later", 'row 2 has the split "later"'),
        ("path,label,set\n0.png,a,train\n1.png,b,test", '"set" looks like a split'),
        ("path,label\nimages/0.png,a", "read from the manifest's folder"),
        ("path,label\n0.png,a\n./0.png,b", "0.png 2 times"),
        ("path,label\n0.png,Pug\n1.png,pug", "differ only in case"),
    ],
)
def test_unusable_manifests_name_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        open_dataset(put(write_images(tmp_path, ["0.png", "1.png"]) / "list.csv", text))


@pytest.mark.parametrize(
    ("written", "classes"),
    [
        (["10", "9.0"], ("9", "10")),
        (["007", "7"], ("007", "7")),
        (["a\xa0b", "c"], ("a b", "c")),
        (["NA", "null"], ("NA", "null")),
    ],
)
def test_a_manifest_with_no_split_keeps_its_labels_apart(tmp_path, written, classes):
    write_images(tmp_path, [f"{row}.png" for row in range(10)])
    text = "path,label\n" + "".join(f"{row}.png,{written[row % 2]}\n" for row in range(10))
    dataset = open_dataset(put(tmp_path / "list.csv", text))
    assert (dataset.classes, sorted(dataset.splits["test"].labels)) == (classes, [0, 1])


def test_a_stray_word_among_integer_labels_gets_a_warning(tmp_path):
    write_images(tmp_path, [f"{row}.png" for row in range(10)])
    text = "path,label\n" + "".join(f"{row}.png,{row % 2 if row else 'n/a'}\n" for row in range(10))
    with pytest.warns(TunnelprobeWarning, match='row 1 has "n/a"'):
        open_dataset(put(tmp_path / "list.csv", text))


def test_samples_with_no_label_are_named(tmp_path):
    with pytest.raises(InputError, match="sample 1 has no label"):
        open_dataset(write_tar(tmp_path / "a.tar", {"0.png": png(0), "0.cls": b"1", "1.png": png(1)}))
    with pytest.raises(InputError, match="row 1 has no label"):
        open_dataset(write_parquet(tmp_path / "a.parquet", range(3), [0, -1, 1]))


def test_unusable_torch_datasets_name_the_cause():
    normalised = [(torch.randn(3, 8, 8), row % 2) for row in range(4)]
    with pytest.raises(InputError, match="with no normalisation"):
        loaded(open_dataset(normalised).splits["train"], paper_preprocessing(8))
    with pytest.raises(InputError, match=r"its \.dataset"):
        open_dataset(torch.utils.data.DataLoader(normalised))
    with pytest.raises(InputError, match="not an image with a label"):
        open_dataset([image for image, _ in normalised])
    split = open_dataset({"train": normalised, "test": normalised}).splits["train"]
    normalised.reverse()
    with pytest.raises(InputError, match="same item each time"):
        split.read(0)


def test_subsets_of_an_image_folder_keep_their_class_names(tmp_path):
    from torchvision.datasets import ImageFolder

    whole = ImageFolder(write_images(tmp_path, [f"{name}/{n}.png" for name in "abc" for n in (0, 1)]))
    subset = torch.utils.data.Subset
    dataset = open_dataset({"train": subset(whole, [4, 2, 3]), "test": subset(whole, [5])})
    assert (dataset.classes, dataset.splits["train"].labels.tolist()) == (("b", "c"), [1, 0, 0])
    assert np.array_equal(EIGHT_BIT_RGB.content(dataset.splits["test"].read(0), ""), picture(5))
