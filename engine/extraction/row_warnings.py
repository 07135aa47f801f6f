"""What a user should know of a dataset's stored rows: those left out, those cut, and those in two splits."""

import logging

import numpy as np

from tunnelprobe.cache.caveats import row_caveats
from tunnelprobe.cache.layout import METADATA
from tunnelprobe.cache.reading import CachedDataset
from tunnelprobe.data.dataset import DIGEST_BYTES
from tunnelprobe.data.modalities import stored_modality
from tunnelprobe.errors import warn


def warn_about_rows(dataset: CachedDataset) -> None:
    modality = stored_modality(dataset.attributes["settings"]["preprocessing"])
    splits = {name: dataset.split(name) for name in dataset.splits}
    digests = {
        name: split.read("digests", 0, split.n_rows).view(f"S{DIGEST_BYTES}").ravel()
        for name, split in splits.items()
    }
    for caveat in row_caveats(dataset):
        warn(caveat)
    for split in splits.values():
        if split.skipped and (split.path / METADATA).exists():
            logging.getLogger(__name__).info("%s lists the rows that were left out.", split.path / METADATA)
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
                f"{dataset.name}: {same.sum()} of the {name} {modality.nouns} are also in {other}. For one, "
                f"{ids[0]} is the same {modality.noun} as {ids[1]}. `fit` leaves such copies out of its "
                "scores once they are over 1% of a split."
            )
