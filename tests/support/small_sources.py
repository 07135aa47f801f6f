"""A small imitation of each kind of source, all of the same images and labels."""

import gzip
import io
import json
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import polars as pl
import torch
from image_files import encoded, picture
from scipy.io import savemat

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


CLASS_FOLDERS = {f"pets/{s}/{NAMES[LABELS[r]]}/{r}.png": png(r) for s, rows in ROWS.items() for r in rows}
