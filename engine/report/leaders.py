"""Which backbone leads on each dataset: the page's first section, and the same scores as a paper's table.

A contest is a set of backbones that were probed on the same dataset in the same way, so that they can be
ranked. An entrant is one of them by the name that is shown, such as "resnet (untrained)". The leader is the
entrant of rank 1, and every other entrant has a paired test against it.
"""

from collections.abc import Iterator

import polars as pl

from tunnelprobe.analysis.recipes import (
    CASE,
    IS_SHUFFLED,
    Row,
    dataset_text,
    distinguishing_columns,
    natural_sort_key,
)
from tunnelprobe.analysis.scales import capital, gain_text, score_text, score_words
from tunnelprobe.analysis.statistics.intervals import ALPHA
from tunnelprobe.analysis.wording import Conclusions
from tunnelprobe.report.markup import (
    MOST_CARDS,
    Columns,
    Html,
    TableColumn,
    bullet_list,
    chosen_layer_cell,
    details,
    fact_list,
    folded_table,
    score_column,
    score_interval_text,
    table,
    tag,
    with_recipe,
)
from tunnelprobe.scores import ACCURACIES, SCORES
from tunnelprobe.tables.typesetting import Bold, Sheet

# Contests that agree in these columns are the same one at different counts of shots.
CONTEST_COLUMNS = ["dataset", "target", "test_on", "solver", "score_name", "folds", "part"]

_N_SHOTS = pl.col("shots").fill_null(2**62)  # null means all rows, which is more than any count
_MOST_SENTENCES_OPEN = 6


# The standings


def standings(conclusions: Conclusions, *, every_shot: bool = False) -> pl.DataFrame:
    """Return the ranking of each contest with several entrants, at the most shots unless `every_shot` is set.

    The rows are those of `rank`, with these columns added: `last_score`, `chance_score`, `shuffled` (the
    score on shuffled labels), the contest's `title`, and `entrant`.
    """
    if conclusions.ranking.is_empty():
        return conclusions.ranking
    ranking = conclusions.ranking.filter(pl.len().over("contest") > 1)
    if ranking.is_empty():
        return ranking

    rows = ranking if every_shot else ranking.filter(_N_SHOTS.max().over(CONTEST_COLUMNS) == _N_SHOTS)
    rows = _with_baselines(rows, conclusions.cases)
    rows = _with_names(rows, _title_columns(ranking))
    order = [natural_sort_key(name) for name in ("dataset", "target", "test_on")]
    return rows.sort(*order, _N_SHOTS, "contest", maintain_order=True)


def entrants_best_first(rows: pl.DataFrame) -> list[str]:
    """Return the entrants of some standings in the order of their mean rank, with controls last."""
    entrants = rows.group_by("entrant").agg(
        is_control=pl.col("control").count() > 0, mean_rank=pl.col("rank").mean()
    )
    return entrants.sort("is_control", "mean_rank", natural_sort_key("entrant"))["entrant"].to_list()


def _with_baselines(rows: pl.DataFrame, cases: pl.DataFrame) -> pl.DataFrame:
    """Return the rows with each entrant's scores at its last layer, by chance, and on shuffled labels."""
    keys = [name for name in CASE if name != "control"]
    real = cases.filter(~IS_SHUFFLED).select(*keys, "last_score", "chance_score")
    rows = rows.join(real, on=keys, how="left", nulls_equal=True, maintain_order="left")

    keys = ["backbone", "shots", *CONTEST_COLUMNS]
    shuffled = cases.filter(IS_SHUFFLED).select(*keys, shuffled="chosen_score").unique(keys)
    return rows.join(shuffled, on=keys, how="left", nulls_equal=True, maintain_order="left")


def _title_columns(ranking: pl.DataFrame) -> list[str]:
    """Return the columns that tell contests apart, but for `test_on`, which the dataset's text names."""
    contests = ranking.unique("contest").with_columns(backbone=None, seed=None, control=None)
    return [name for name in distinguishing_columns(contests) if name != "test_on"]


def _with_names(rows: pl.DataFrame, title_columns: list[str]) -> pl.DataFrame:
    """Return the rows with `entrant`, and with a `title` that is the same throughout a contest."""
    titles = []
    entrants = []
    for row in rows.iter_rows(named=True):
        titles.append(with_recipe(dataset_text(row), row, title_columns))
        entrants.append(with_recipe(row["backbone"], row, ["control"]))
    rows = rows.with_columns(title=pl.Series(titles), entrant=pl.Series(entrants))
    return rows.with_columns(pl.col("title").first().over("contest"))


# The section "Which backbone"


def backbone_section(conclusions: Conclusions, figures: list[Html]) -> Iterator[Html]:
    """Yield the section's parts, or nothing if no backbones compete."""
    all_rows = standings(conclusions, every_shot=True)
    if all_rows.is_empty():
        return
    columns = _entrant_columns(all_rows)

    at_most_shots = standings(conclusions)
    if at_most_shots["contest"].n_unique() <= MOST_CARDS:
        cards = [_leader_card(contest) for contest in at_most_shots.partition_by("contest")]
        yield tag("div", *cards, class_="cards")
    else:
        yield _leader_table(at_most_shots, columns)

    sentences = bullet_list(conclusions.winners, "verdict")
    if len(conclusions.winners) > _MOST_SENTENCES_OPEN:
        sentences = details("Each lead, in words", sentences)
    yield sentences
    if conclusions.caveats:
        yield bullet_list(conclusions.caveats, "caveats")
    yield from figures
    columns |= _comparison_columns(all_rows)
    yield folded_table("Every backbone on every dataset", all_rows, columns, "rank")


def _entrant_columns(rows: pl.DataFrame) -> Columns:
    """Return the columns that name an entrant and give its own score."""
    return {
        "title": TableColumn("Dataset"),
        "rank": TableColumn("Rank"),
        "entrant": TableColumn("Backbone", _entrant_cell),
        "chosen_layer": TableColumn("Layer", chosen_layer_cell),
        "score": score_column(capital(score_words(rows["score_name"])), "score", rows),
        "score_low": TableColumn("95% interval", score_interval_text),
    }


def _comparison_columns(rows: pl.DataFrame) -> Columns:
    """Return the columns that compare an entrant with its leader."""
    unit = " (points)" if rows["score_name"].is_in(ACCURACIES).all() else ""
    return {
        "difference": TableColumn(f"Against the leader{unit}", _difference_from_leader),
        "p_holm": TableColumn("Holm p", _p_text),
        "mean_rank": TableColumn("Mean rank", ".3g"),
        "note": TableColumn("Note"),
    }


def _leader_card(contest: pl.DataFrame) -> Html:
    """Return the card of one contest: its leader, and how sure the lead over the runner-up is."""
    leader, runner_up = contest.head(2).iter_rows(named=True)
    score_name = leader["score_name"]
    facts = {f"Test {SCORES[score_name].display_name}": score_text(score_name, leader["score"])}
    if leader["score_low"] is not None:
        facts["95% interval"] = score_interval_text(leader)
    facts[f"Next, {runner_up['entrant']}"] = score_text(score_name, runner_up["score"])
    if runner_up["p_holm"] is not None:
        facts["Holm p of the lead"] = _p_text(runner_up)
    return tag(
        "div",
        tag("h3", leader["title"]),
        tag("p", tag("b", leader["entrant"]), class_="layer"),
        tag("p", chosen_layer_cell(leader), class_="gain"),
        fact_list(facts),
        tag("span", "not above chance", class_="badge") if leader["above_chance"] is False else None,
        class_="card",
    )


def _leader_table(rows: pl.DataFrame, entrant_columns: Columns) -> Html:
    """Return a table of each contest's leader, with the name and p-value of the runner-up below it."""
    rows = rows.with_columns(runner_up=pl.col("entrant").shift(-1), p_holm=pl.col("p_holm").shift(-1))
    leaders = rows.unique("contest", keep="first", maintain_order=True)
    columns = entrant_columns | {
        "runner_up": TableColumn("Next"),
        "p_holm": TableColumn("Holm p of the lead", _p_text),
    }
    del columns["rank"]
    return table(leaders, columns)


def _entrant_cell(row: Row) -> Html:
    return tag("b" if row["rank"] == 1 else "span", row["entrant"])


def _difference_from_leader(row: Row) -> str:
    """Return an entrant's difference from its leader, with the interval if it has one."""
    if row["difference_low"] is None:
        return "–" if row["rank"] == 1 else _difference_text(row, "difference")
    low = _difference_text(row, "difference_low")
    high = _difference_text(row, "difference_high")
    return f"{_difference_text(row, 'difference')} ({low} to {high})"


def _difference_text(row: Row, column: str) -> str:
    """Return a difference of scores with its sign. That of two accuracies is in points."""
    scale = 100 if row["score_name"] in ACCURACIES else 1
    return gain_text(row["score_name"], float(row[column]) * scale)


def _p_text(row: Row) -> str:
    return "< 0.001" if row["p_holm"] < 0.001 else f"{row['p_holm']:.3f}"


# The table for a paper


def scores_sheet(rows: pl.DataFrame, caveats: list[str]) -> Sheet:
    """Return some standings as a table to typeset, with a row for each entrant and a column per contest."""
    has_several_scores = rows["score_name"].n_unique() > 1
    headings = ["Backbone"]
    cells_by_contest = []
    for contest in rows.partition_by("contest"):
        heading = contest["title"][0]
        if has_several_scores:
            heading += f", {score_words(contest['score_name'])}"
        headings.append(heading)
        cells_by_contest.append({row["entrant"]: _sheet_cell(row) for row in contest.iter_rows(named=True)})

    body = []
    for entrant in entrants_best_first(rows):
        scores = [cells.get(entrant, "–") for cells in cells_by_contest]
        body.append([entrant, *scores])
    is_numeric = [False] + [True] * len(cells_by_contest)
    return Sheet(headings, body, is_numeric, " ".join([_sheet_note(rows), *caveats]))


def _sheet_cell(row: Row) -> str:
    """Return text such as "†71.5 ± 2.1 (9)", whose parts `_sheet_note` explains."""
    score_name = row["score_name"]
    text = score_text(score_name, row["score"]).removesuffix("%").replace("-", "−")
    if row["score_low"] is not None:
        margin = max(abs(row["score_low"] - row["score"]), abs(row["score_high"] - row["score"]))
        text += " ± " + score_text(score_name, margin).removesuffix("%")
    text += f" ({row['chosen_layer']})"
    if row["rank"] == 1:
        return Bold(text)
    is_tied_with_leader = row["p_holm"] is not None and row["p_holm"] >= ALPHA
    return f"†{text}" if is_tied_with_leader else text


def _sheet_note(rows: pl.DataFrame) -> str:
    """Return the sentences that say what the cells of the table mean."""
    score_names = rows["score_name"]
    unit = " (%)" if score_names.is_in(ACCURACIES).all() else ""
    margin = " ± the wider side of its 95% interval," if rows["score_low"].count() else ""
    return (
        f"Test {score_words(score_names)}{unit}{margin} and the chosen layer's index. Bold is the leader; "
        "† marks those that a paired test, with Holm's correction, cannot tell from it."
    )
