"""Rows in groups whose labels are random, so that only a leak lets a probe beat chance."""

import numpy as np
import polars as pl
import torch
from PIL import Image

import tunnelprobe

N_PATIENTS, N_VISITS = 60, 4
NEAREST = {"solver": "knn", "neighbors": 1}  # the probe that gains most from a leak


def write_visits(folder, noise, **columns):
    """A manifest of each patient's images, which are exact copies if `noise` is 0.

    Each of the `columns` is a function from a patient's number to its cell.
    """
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    rows = []
    for patient in range(N_PATIENTS):
        looks = random.integers(20, 235, (2, 2, 3)).repeat(4, 0).repeat(4, 1)
        label = "ab"[random.integers(2)]
        for visit in range(N_VISITS):
            pixels = looks + random.integers(0, noise + 1, looks.shape)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{patient}-{visit}.png")
            cells = {name: cell(patient) for name, cell in columns.items()}
            rows.append({"path": f"{patient}-{visit}.png", "label": label, **cells})
    pl.DataFrame(rows).write_csv(folder / "visits.csv")
    return folder / "visits.csv"


def patients_of(sample_ids):
    return {int(sample_id.partition("-")[0]) for sample_id in sample_ids}


def small_network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 32, 3), torch.nn.ReLU())


def extract_visits(source, cache, **options):
    return tunnelprobe.extract(small_network(), {"d": source}, cache, size=8, layers="1", **options)


def import_rows(path, arrays, n_train, dataset="d"):
    train = {name: values[:n_train] for name, values in arrays.items()}
    test = {name: values[n_train:] for name, values in arrays.items()}
    tunnelprobe.import_features(path, dataset, train=train, test=test)
    return path
