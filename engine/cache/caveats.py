"""The doubts about a cached dataset that hold for every probe on it."""

from collections.abc import Iterator

from tunnelprobe.cache.reading import Cache, CachedDataset
from tunnelprobe.cache.records import count_cut
from tunnelprobe.data.describing import describe_cut
from tunnelprobe.data.modalities import stored_modality


def stored_caveats(cache: Cache, dataset: CachedDataset) -> list[str]:
    """Return what `extract` warned of: the backbone, the source, and the rows that it left out or cut."""
    return [
        *cache.attributes.get("provenance", {}).get("caveats", ()),
        *dataset.attributes.get("provenance", {}).get("caveats", ()),
        *row_caveats(dataset),
    ]


def row_caveats(dataset: CachedDataset) -> Iterator[str]:
    """Yield a doubt for the rows that were unreadable, and one for those that were cut."""
    identity = dataset.attributes["settings"].get("preprocessing")
    if identity is None:  # it was imported
        return
    nouns = stored_modality(identity).nouns
    splits = {name: dataset.split(name) for name in dataset.splits}
    for name, split in splits.items():
        if split.skipped:
            sample_id, entry = min(split.skipped.items())
            yield (
                f"{dataset.name}/{name} leaves out {len(split.skipped)} of its {nouns} as unreadable, such "
                f"as {sample_id} ({entry['reason']})."
            )
    if n_cut := sum(count_cut(split.records) for split in splits.values()):
        n_rows = sum(split.n_rows for split in splits.values())
        yield f"{dataset.name}: {describe_cut(n_cut, n_rows, identity)}"
