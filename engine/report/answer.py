"""The layer to use for each dataset, and how sure that is."""

from collections.abc import Callable, Iterator

import polars as pl

from tunnelprobe.analysis.advice import stays_at_last
from tunnelprobe.analysis.recipes import RUN, in_order, recipe_text, varying
from tunnelprobe.analysis.scales import ACCURACIES, capital, gain_text, score_text, score_words
from tunnelprobe.analysis.verdict import Verdict
from tunnelprobe.report.markup import (
    MOST_LISTED,
    MOST_OPEN,
    Columns,
    Html,
    Row,
    folded,
    headed,
    join,
    listed,
    table,
    tag,
)
from tunnelprobe.scores import SCORES

MOST_CARDS = 4


def score_cell(column: str, rows: pl.DataFrame) -> Callable[[Row], object]:
    """Where the rows have several kinds of score, each cell names its own."""
    mixed = rows["score_name"].n_unique() > 1 and column != "last_score"

    def cell(row: Row) -> Html:
        name = row["score_name"]
        return join(
            [score_text(name, row[column]), tag("small", f" {SCORES[name].words}") if mixed else None]
        )

    return cell


def _gain(row: Row) -> str:
    return gain_text(row["score_name"], row["gain"])


def _interval(row: Row) -> str:
    return " to ".join(gain_text(row["score_name"], row[end]) for end in ("gain_low", "gain_high"))


def layer_cell(row: Row) -> Html:
    name = row["chosen_layer_name"]
    index = None if name == str(row["chosen_layer"]) else tag("small", f" layer {row['chosen_layer']}")
    return join([tag("b", name if index else f"layer {name}"), index])


def _reading(row: Row) -> Html:
    return tag("span", row["reading"], class_=f"badge {'sure' if row['sure'] else 'plain'}")


def _as_good(row: Row) -> str:
    first, final = row["as_good_from"], row["as_good_to"]
    return str(first) if first == final else f"{first} to {final}"


def _card(row: Row, apart: list[str]) -> Html:
    backbone = row["backbone"] if "backbone" in apart else ""
    run = ", ".join(filter(None, [backbone, recipe_text(row, apart, after=backbone)]))
    name = row["score_name"]
    facts, gain = {f"Test {SCORES[name].words}": score_text(name, row["chosen_score"])}, None
    if row["gain"] is not None and not stays_at_last(row):
        amount = tag("strong", _gain(row), class_="sure" if row["sure"] else None)
        gain = tag("p", amount, " points" if name in ACCURACIES else " gain", " over the last", class_="gain")
        facts["Last layer"] = score_text(name, row["last_score"])
        if row["gain_low"] is not None:
            facts["95% interval"] = _interval(row)
    if row["fold_layers"] is not None:
        facts["Folds chose"] = row["fold_layers"]
    if row["as_good_from"] != row["as_good_to"]:
        facts["As good as best"] = _as_good(row)
    return tag(
        "div",
        tag("h3", row["label"], tag("small", f" {run}") if run else None),
        tag("p", layer_cell(row), class_="layer"),
        gain,
        listed(facts),
        _reading(row),
        tag("p", capital(row["advice"]), class_="aside"),
        class_="card",
    )


def caveats(said: Verdict) -> Iterator[Html]:
    if said.caveats:
        yield tag("ul", *(tag("li", line) for line in said.caveats), class_="caveats")


def answer(said: Verdict, *, first: bool) -> Iterator[Html]:
    """The page's `first` section holds the caveats."""
    rows = said.layers.sort("is_id", *in_order("dataset", *RUN)).with_columns(
        label=pl.when("is_id").then(pl.col("dataset") + " (ID)").otherwise("dataset")
    )
    apart = [name for name in varying(rows) if name != "seed"]
    names = rows["score_name"]
    words = score_words(names)
    columns: Columns = {
        "label": ("Dataset", ""),
        **headed([name for name in apart if name != "score_name"]),
        "chosen_layer": ("Layer", layer_cell),
        "chosen_score": (capital(words), score_cell("chosen_score", rows)),
        "last_score": ("Last layer", score_cell("last_score", rows)),
        "gain": ("Gain (points)" if names.is_in(ACCURACIES).all() else "Gain", _gain),
        "gain_low": ("95% interval", _interval),
        "as_good_from": ("As good as the best", _as_good),
        "chosen_on": ("Reading", _reading),
    }
    if rows.height <= MOST_CARDS:
        yield tag("div", *(_card(row, apart) for row in rows.iter_rows(named=True)), class_="cards")
    elif rows.height <= MOST_OPEN or first:
        yield table(rows.head(MOST_LISTED), columns)
    else:
        yield folded(f"The layer to use in each of the {rows.height:,} cases", rows, columns)
    yield tag("ul", *(tag("li", line) for line in said.tunnels), class_="verdict")
    if first:
        yield from caveats(said)
    yield tag("p", " ".join(said.method), class_="aside")
