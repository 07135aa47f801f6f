"""What a user should know of a dataset's stored rows: those left out, those cut, and those in two splits."""

import logging

import numpy as np

from tunnelprobe.cache.reading import CachedDataset
from tunnelprobe.cache.records import count_cut
from tunnelprobe.data.dataset import DIGEST_BYTES
from tunnelprobe.data.describing import describe_cut
from tunnelprobe.data.modalities import stored_modality
from tunnelprobe.errors import warn


def warn_about_rows(dataset: CachedDataset) -> None:
    identity = dataset.attributes["settings"]["preprocessing"]
    modality = stored_modality(identity)
    splits = {name: dataset.split(name) for name in dataset.splits}
    digests = {
        name: split.read("digests", 0, split.n_rows).view(f"S{DIGEST_BYTES}").ravel()
        for name, split in splits.items()
    }
    for name, split in splits.items():
        if split.skipped:
            sample_id, entry = min(split.skipped.items())
            warn(
                f"{dataset.name}/{name} leaves out {len(split.skipped)} of its {modality.nouns} as "
                f"unreadable, such as {sample_id} ({entry['reason']}). {split.path}/zarr.json lists them."
            )
    if n_cut := sum(count_cut(split.records) for split in splits.values()):
        n_rows = sum(split.n_rows for split in splits.values())
        warn(f"{dataset.name}: {describe_cut(n_cut, n_rows, identity)}")
    if n_redone := sum(
        record.source.get("redone", 0) for split in splits.values() for record in split.records
    ):
        logging.getLogger(__name__).info(
            "%s: %d %s were in batches that overflowed float16, and were run in float32.",
            dataset.name,
            n_redone,
            modality.nouns,
        )
    for name, other in (("test", "train"), ("val", "train"), ("test", "val")):
        if name in splits and other in splits and (same := np.isin(digests[name], digests[other])).any():
            row = int(same.argmax())
            twin = int((digests[other] == digests[name][row]).argmax())
            ids = [splits[one].read("sample_ids", at, at + 1)[0] for one, at in ((name, row), (other, twin))]
            warn(
                f"{dataset.name}: {same.sum()} of the {name} {modality.nouns} are also in {other}, which "
                f"flatters accuracy. For one, {ids[0]} is the same {modality.noun} as {ids[1]}."
            )
