"""The `note` of a curve's metrics: why one is null, and what qualifies the others."""

import polars as pl

from tunnelprobe.analysis.scales import ERRORS, IS_ACCURACY, IS_ERROR, WORDS


def missing_layers(table: pl.DataFrame, probes: pl.DataFrame) -> pl.Series:
    """For each curve, the layers of its backbone that it lacks, as text."""
    index = pl.col("layer_index")
    backbones = probes.group_by("backbone").agg(
        index.unique(), pl.col("plain").all(), pl.col("depth", "last_index").max()
    )
    expected = {}
    for backbone, indices, plain, depth, last in backbones.iter_rows():
        known = {*indices, last} - {None} if plain else {*indices, *range(1, min(depth, 10_000) + 1)}
        span = range(min(known), max(known) + 1)
        # In another tool's table, a few holes are gaps; many mean that it counts in steps.
        expected[backbone] = set(span) if len(known) > 0.6 * len(span) else known
    texts = []
    for backbone, indices in table.select("backbone", "indices").iter_rows():
        missing = sorted(expected[backbone].difference(indices))
        more = f" and {len(missing) - 6} more" if len(missing) > 6 else ""
        texts.append(", ".join(map(str, missing[:6])) + more if missing else None)
    return pl.Series("missing", texts, dtype=pl.String)


def note() -> pl.Expr:
    def say(condition: pl.Expr, text: str, *values: str | pl.Expr) -> pl.Expr:
        return pl.when(condition).then(pl.format(text, *values) if values else pl.lit(text))

    id_reason = pl.coalesce(
        say(
            pl.col("id_dataset").is_null(),
            "no ID dataset (--id, the backbone's own training data), so no pearson or alignment",
        ),
        pl.when(pl.col("id_run").is_null()).then("id_note"),
        say(
            pl.col("id_run").is_null(),
            "the ID dataset {} was not probed in the same way, so no pearson or alignment",
            "id_dataset",
        ),
        say(pl.col("n_shared") < 3, "under 3 layers shared with the ID curve, so no pearson"),
        say(pl.col("flat"), "the curve is constant, so no pearson"),
        say(pl.col("id_flat"), "the ID curve is constant, so no pearson"),
        say(
            pl.col("n_shared") < pl.col("n_layers"),
            "pearson is over the {} layers of the ID curve",
            "n_shared",
        ),
    )
    last, paired = pl.col("last_score"), pl.col("id_run").is_not_null()
    no_alignment = paired & pl.col("alignment").is_null() & last.is_not_null()
    by_classes = IS_ACCURACY & pl.col("id_is_accuracy")
    by_mean = pl.col("folds").is_not_null() & pl.col("validated") & pl.col("fold_layers").is_null()
    notes = pl.concat_str(
        say(pl.col("missing").is_not_null(), "missing layers: {}", "missing"),
        pl.coalesce(
            say(
                pl.col("disorder").is_not_null(),
                "the layers are not in depth order ({}), so no retained, tunnel, gain or alignment; "
                "fit --layers can choose those of one part",
                "disorder",
            ),
            say(
                last.is_null(),
                "the backbone's last layer was not probed, so no retained, tunnel, gain or alignment",
            ),
            say(pl.col("n_layers") == 1, "one layer only, so no retained or tunnel"),
            say(last < 0, "the last layer's {} is negative, so no retained", WORDS),
            say(pl.col("retained").is_null(), "every {} is 0, so no retained", WORDS),
        ),
        say(pl.col("joined").is_not_null(), "layers side by side are left out: {}", "joined"),
        pl.when(paired).then("id_note"),
        id_reason,
        pl.coalesce(
            say(
                no_alignment & pl.col("id_last").is_null(),
                "the ID curve lacks the last layer, so no alignment",
            ),
            say(
                no_alignment & (IS_ERROR | pl.col("id_score_name").is_in(ERRORS)),
                "an error has no fixed scale, so no alignment",
            ),
            say(no_alignment & pl.col("negative_margin"), "a last layer is below chance, so no alignment"),
            say(no_alignment & by_classes, "no n_classes, so no alignment"),
            say(no_alignment, "the score at chance is not known, so no alignment"),
        ),
        say(pl.col("n_unconverged") > 0, "probes that did not converge: {}", "n_unconverged"),
        pl.col("noise_note"),
        say(by_mean, "the layer is chosen by the mean over folds and not inside each, which flatters it"),
        separator="; ",
        ignore_nulls=True,
    )
    return notes.replace("", None)
