"""What a reader must know before trusting a result, in three forms.

caveats   sentences on what may make scores mislead, from `fit` or found here; shown with every result
method    sentences on how the results were reached, for the report
note      a curve's column, which says why one of its metrics is null, and what qualifies the others

A curve is one backbone's scores by layer on one dataset, probed in one way. A case is the mean of the curves
that differ only in their seed, and `cases` has a row for each (see `Measures.cases`). The ID curve is the one
on the backbone's own training data.
"""

from collections.abc import Iterator

import polars as pl

from tunnelprobe.analysis.recipes import dataset_text, mismatched_rows_sentences
from tunnelprobe.analysis.scales import ERRORS, IS_ACCURACY, IS_ERROR, SCORE_WORDS, score_words
from tunnelprobe.errors import some_of
from tunnelprobe.places import HEAD, RESIDUAL
from tunnelprobe.scores import ACCURACIES
from tunnelprobe.tables.schemas import CAVEAT_SEPARATOR

_ENOUGH_TEST_ROWS = 200
_MOST_DATASETS_NAMED = 4
_MOST_LAYERS_NAMED = 6
_MOST_LAYERS_EXPECTED = 10_000  # so that an absurd `n_layers` does not fill the memory
# Another tool's table that has more than this share of the indices in its range has gaps. One that has
# fewer counts its layers in steps.
_DENSE_SHARE = 0.6


# Caveats


def all_caveats() -> pl.Expr:
    """Return an aggregation of the column `caveats` that has each caveat once, or null if there is none."""
    together = pl.col("caveats").drop_nulls().unique(maintain_order=True).str.join(CAVEAT_SEPARATOR)
    distinct = together.str.split(CAVEAT_SEPARATOR).list.unique(maintain_order=True)
    return distinct.list.join(CAVEAT_SEPARATOR).replace("", None)


def caveat_sentences(cases: pl.DataFrame) -> Iterator[str]:
    """Yield every caveat of some cases, with the datasets that it is about, as in "pets: some probes ..."."""
    yield from recorded_caveats(cases)
    yield from mismatched_rows_sentences(cases)
    yield from _few_rows_caveat(cases)
    for applies, caveat in _conditional_caveats():
        affected = cases.filter(applies)
        if affected.height:
            yield f"{_name_datasets(affected, cases)}: {caveat}"


def recorded_caveats(cases: pl.DataFrame) -> Iterator[str]:
    """Yield each caveat of the column `caveats` once, after the datasets that it is about."""
    listed = cases.drop_nulls("caveats").with_columns(pl.col("caveats").str.split(CAVEAT_SEPARATOR))
    for affected in listed.explode("caveats").partition_by("caveats"):
        yield f"{_name_datasets(affected, cases)}: {_without_dataset_name(affected)}"


def _without_dataset_name(affected: pl.DataFrame) -> str:
    """Return the caveat that some cases share, less the "DATASET: " with which `fit` may have begun it.

    The name stays unless all were tested on that dataset, since it then says which of theirs is meant.
    """
    caveat: str = affected["caveats"][0]
    tested_on = affected["test_on"].fill_null(affected["dataset"])
    if tested_on.n_unique() > 1:
        return caveat
    return caveat.removeprefix(f"{tested_on[0]}: ")


def _name_datasets(affected: pl.DataFrame, cases: pl.DataFrame) -> str:
    """Return the datasets of the `affected` cases, as in "cifar100, pets (3 of 8 curves)".

    The count is given only if some of the `cases` on those datasets are not affected.
    """
    names = dict.fromkeys(map(dataset_text, affected["dataset", "test_on"].iter_rows(named=True)))
    text = some_of(names, _MOST_DATASETS_NAMED)
    n_cases = cases.join(affected, on=["dataset", "test_on"], how="semi", nulls_equal=True).height
    if affected.height < n_cases:
        text += f" ({affected.height} of {n_cases} curves)"
    return text


def _few_rows_caveat(cases: pl.DataFrame) -> Iterator[str]:
    """Yield one caveat if some cases have few test rows."""
    affected = cases.filter(pl.col("n_test").is_between(1, _ENOUGH_TEST_ROWS - 1))
    if affected.is_empty():
        return
    counts = affected["n_test"].to_numpy()
    fewest = int(counts.min())
    how_many = f"as few as {fewest}" if counts.max() > fewest else str(fewest)
    if affected.select(IS_ACCURACY.all()).item():
        # 1 / √n is two standard errors of an accuracy of a half.
        effect = f"an accuracy can be {100 / fewest**0.5:.0f} points off"
    else:
        effect = "a score can be far off"
    yield f"{_name_datasets(affected, cases)}: with {how_many} test rows, {effect}."


def _conditional_caveats() -> list[tuple[pl.Expr, str]]:
    """Return a (condition on a case, caveat) pair for each caveat whose wording is fixed."""
    has_no_predictions = pl.col("tested_from") == "scores"
    drop_is_untested = pl.col("tunnel_p").is_null() & pl.col("tunnel_share").is_not_null()
    is_untested = drop_is_untested | pl.col("chance_p").is_null()
    has_convergence_caveat = pl.col("caveats").str.contains("did not converge").fill_null(False)
    return [
        (
            pl.col("chosen_on") == "test",
            "there is no validation score, so the layer is picked on test. That flatters its score and "
            "gain; any interval of a gain is widened for it.",
        ),
        (
            pl.col("n_tried") > pl.col("n_layers"),
            "without kept predictions, the outer folds cannot each choose a head, so heads are chosen by the "
            "mean over folds. That flatters their scores; the tests allow for every head tried.",
        ),
        (
            pl.col("shots").is_not_null() & (pl.col("n_seeds") == 1),
            "there is one draw of the shots, and another could give another answer. No interval covers "
            "that, so no tunnel or winner is claimed: fit with --seeds 5.",
        ),
        (
            has_no_predictions & ~is_untested,
            "no predictions were at hand, so there is no interval. The tests use the scores and the number "
            "of rows alone, and can miss a small drop.",
        ),
        (
            has_no_predictions & is_untested,
            "the tests against noise or chance could not be made. They need the predictions that "
            "fit --out keeps, of five or more groups if there are any, or else accuracies with n_test and "
            "n_classes.",
        ),
        (
            (pl.col("n_unconverged") > 0) & ~has_convergence_caveat,
            "some probes did not converge, so their scores may be too low.",
        ),
    ]


# The method


def method_sentences(cases: pl.DataFrame) -> Iterator[str]:
    """Yield the sentences that say how these cases' layers were chosen and tested."""
    score_names = cases["score_name"]
    is_validated = cases["chosen_on"] == "validation"
    if is_validated.any():
        proviso = "" if is_validated.all() else ", where there is one,"
        yield f"Layers are chosen on validation {score_words(score_names)}{proviso} and scored on test."
    if HEAD in cases["part"]:
        by_fold = ", which each outer fold finds for itself" if cases["fold_heads"].count() else ""
        yield f"The heads' curve has, at each depth, the head that is best on validation{by_fold}."
    if cases["part"].n_unique() > 1:
        yield "Each part is judged on its own, against that part of the last block."
    if cases["fold_layers"].count():
        yield (
            "Under outer folds, each fold chooses its own layer without its test rows, and the score pools "
            "their predictions. The layer that is named is the best on validation over all folds."
        )
    if (cases["n_seeds"] > 1).any():
        yield (
            "Scores are means over seeds. Seeds share the test rows, so they are tested together, with their "
            "spread as further noise."
        )
    if not score_names.is_in(ACCURACIES).all():
        of_errors = "; that of an error is how far it falls" if score_names.is_in(ERRORS).any() else ""
        yield f"A gain is in points for accuracy, and otherwise in the score's own unit{of_errors}."
    if cases["gain_low"].count():
        or_groups = ", or over their groups where there are any" if cases["n_groups"].count() else ""
        yield f"Intervals come from paired resampling over the test rows{or_groups}."
    if not cases["is_id"].all():
        yield (
            "A tunnel is claimed only if probes are above chance and an earlier layer beats the last beyond "
            "noise, corrected for the layers and datasets tried. The paper's rule picks the best layer on "
            "test, and counts any drop."
        )


# Notes


def remark_if(condition: pl.Expr | bool, text: str, *values: str | pl.Expr) -> pl.Expr:
    """Return a text where a condition holds, and null elsewhere. Columns in `values` fill its braces."""
    return pl.when(condition).then(pl.format(text, *values) if values else pl.lit(text))


def join_remarks(*remarks: pl.Expr) -> pl.Expr:
    """Return the remarks that are not null as one note, or null if there is none."""
    return pl.concat_str(*remarks, separator="; ", ignore_nulls=True).replace("", None)


def curve_note() -> pl.Expr:
    """Return the column `note`, for a table with a row for each curve, as `metrics.py` builds it.

    For example: "missing layers: 3; the curve is constant, so no pearson". Besides the metrics, it reads:

        missing, joined  the layers that the curve lacks, and those probed side by side, as text
        disorder         why the layers are not in depth order, or null if they are
        validated        whether every layer has a validation score
        fold_layers      the layers that the outer folds chose, or null if they made no choice
        id_run, id_note  the number of the matching ID curve, or null, and a remark on that match
        n_shared         the number of layers that it shares with the ID curve
        flat, id_flat    whether the curve, or the ID curve, is constant over those layers
        id_last          the ID curve's score at the last layer
        negative_margin  whether a last layer below chance rules out an alignment
        noise_note       why there is no interval
    """
    chosen_by_mean = pl.col("folds").is_not_null() & pl.col("validated") & pl.col("fold_layers").is_null()
    return join_remarks(
        remark_if(pl.col("missing").is_not_null(), "missing layers: {}", "missing"),
        _remark_on_retained(),
        remark_if(pl.col("joined").is_not_null(), "layers side by side are left out: {}", "joined"),
        pl.when(pl.col("id_run").is_not_null()).then("id_note"),
        _remark_on_pearson(),
        _remark_on_alignment(),
        remark_if(pl.col("n_unconverged") > 0, "probes that did not converge: {}", "n_unconverged"),
        pl.col("noise_note"),
        remark_if(
            chosen_by_mean,
            "the layer is chosen by the mean over folds and not inside each, which flatters it",
        ),
    )


def _remark_on_retained() -> pl.Expr:
    """Return the first reason why a curve has no % retained."""
    last = pl.col("last_score")
    return pl.coalesce(
        remark_if(
            pl.col("disorder").is_not_null(),
            "the layers are not in depth order ({}), so no retained, tunnel, gain or alignment; "
            "fit --layers can choose those of one part",
            "disorder",
        ),
        remark_if(
            last.is_null(),
            "the backbone's last layer was not probed, so no retained, tunnel, gain or alignment",
        ),
        remark_if(pl.col("n_layers") == 1, "one layer only, so no retained or tunnel"),
        remark_if(last < 0, "the last layer's {} is negative, so no retained", SCORE_WORDS),
        remark_if(pl.col("retained").is_null(), "every {} is 0, so no retained", SCORE_WORDS),
    )


def _remark_on_pearson() -> pl.Expr:
    """Return the first reason why a curve has no correlation with an ID curve, or one over fewer layers."""
    has_no_id_curve = pl.col("id_run").is_null()
    n_shared = pl.col("n_shared")
    return pl.coalesce(
        remark_if(
            pl.col("id_dataset").is_null(),
            "no ID dataset (--id, the backbone's own training data), so no pearson or alignment",
        ),
        pl.when(has_no_id_curve).then("id_note"),
        remark_if(
            has_no_id_curve,
            "the ID dataset {} was not probed in the same way, so no pearson or alignment",
            "id_dataset",
        ),
        remark_if(n_shared < 3, "under 3 layers shared with the ID curve, so no pearson"),
        remark_if(pl.col("flat"), "the curve is constant, so no pearson"),
        remark_if(pl.col("id_flat"), "the ID curve is constant, so no pearson"),
        remark_if(n_shared < pl.col("n_layers"), "pearson is over the {} layers of the ID curve", "n_shared"),
    )


def _remark_on_alignment() -> pl.Expr:
    """Return the first reason why a curve has no alignment, though it has an ID curve and a last layer."""
    is_missing = (
        pl.col("id_run").is_not_null() & pl.col("alignment").is_null() & pl.col("last_score").is_not_null()
    )
    has_an_error = IS_ERROR | pl.col("id_score_name").is_in(ERRORS)
    are_accuracies = IS_ACCURACY & pl.col("id_is_accuracy")
    reason = pl.coalesce(
        remark_if(pl.col("id_last").is_null(), "the ID curve lacks the last layer, so no alignment"),
        remark_if(has_an_error, "an error has no fixed scale, so no alignment"),
        remark_if(pl.col("negative_margin"), "a last layer is below chance, so no alignment"),
        remark_if(are_accuracies, "no n_classes, so no alignment"),
        pl.lit("the score at chance is not known, so no alignment"),
    )
    return pl.when(is_missing).then(reason)


def missing_layers(curves: pl.DataFrame, probes: pl.DataFrame) -> pl.Series:
    """Return the column `missing`: the layers of its backbone that each curve lacks, as text, or null.

    `curves` has a row for each curve, with its layers listed in `indices`. `probes`, a row for each curve and
    layer, shows which layers to expect. `is_foreign` marks another tool's table, which may not give the
    backbone's `depth`.
    """
    backbones = probes.group_by("backbone", "part").agg(
        pl.col("layer_index").unique(), pl.col("is_foreign").all(), pl.col("depth", "last_index").max()
    )
    expected = {}
    for backbone, part, indices, is_foreign, depth, last_index in backbones.iter_rows():
        known = set(indices)
        if not is_foreign and part in (None, RESIDUAL):  # the other parts are not at every depth
            known.update(range(1, min(depth, _MOST_LAYERS_EXPECTED) + 1))
        elif last_index is not None:
            known.add(last_index)
        span = range(min(known), max(known) + 1)
        expected[backbone, part] = set(span) if len(known) > _DENSE_SHARE * len(span) else known

    texts = []
    for backbone, part, indices in curves.select("backbone", "part", "indices").iter_rows():
        missing = sorted(expected[backbone, part].difference(indices))
        texts.append(some_of(map(str, missing), _MOST_LAYERS_NAMED) if missing else None)
    return pl.Series("missing", texts, dtype=pl.String)
