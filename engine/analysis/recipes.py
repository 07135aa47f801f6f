"""The columns that tell curves apart, and how a sentence names them."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from tunnelprobe.columns import UNTRAINED
from tunnelprobe.scores import SCORES

SOLVING = ["solver", "shots", "seed", "settings"]
AIM = ["target", "task", "score_name", "folds", "test_on", "control"]
RECIPE = [*SOLVING, *AIM]  # rows that differ in these are never mixed
RUN = ["backbone", *RECIPE]
CURVE = [*RUN, "dataset"]
CASE = [name for name in CURVE if name != "seed"]  # a curve's seeds are judged together

IS_SHUFFLED = pl.col("control").is_not_null() & (pl.col("control") != UNTRAINED)

FIRST_AIM = {"target": "label", "task": "classes", "score_name": "accuracy"}  # of tables that name none


def natural(name: str) -> pl.Expr:
    """A sort key that puts epoch 2 before epoch 10."""
    padded = pl.col(name).cast(pl.String).str.replace_all("[0-9]+", "0" * 12 + "${0}")
    return padded.str.replace_all("0*([0-9]{12})", "${1}")


def in_order(*names: str) -> list[pl.Expr]:
    """Sort keys for columns of a curve. Each name follows its own key, which "01" and "1" share."""
    return [
        key for name in names for key in [natural(name)] * (name in ("backbone", "dataset")) + [pl.col(name)]
    ]


def has_aim(table: pl.DataFrame) -> bool:
    """Whether a table has our `AIM`. In any other, columns of those names are the user's own."""
    if not {"score_name", "task"} <= set(table.columns) or table.schema["score_name"].is_nested():
        return False
    return bool(table["score_name"].cast(pl.String).is_in(list(SCORES)).any())


def recipe_of(table: pl.DataFrame) -> list[str]:
    stepped = "step" in table and "backbone" in table and not follows(table, "step", ["backbone"])
    names = [*(RECIPE if has_aim(table) else SOLVING), *["step"] * stepped]
    return [name for name in names if name in table.columns]


def follows(table: pl.DataFrame, name: str, others: list[str]) -> bool:
    """Whether the `others` settle a column's value."""
    return table.n_unique([*others, name]) == (table.n_unique(others) if others else 1)


def only_untrained(table: pl.DataFrame) -> bool:
    """Whether its controls differ from the other rows only as backbones, which a variable may describe."""
    return set(table["control"].unique()) <= {None, "none", UNTRAINED}


def varying(table: pl.DataFrame) -> list[str]:
    """The columns needed to tell the runs of a table apart, and those that a reader must not miss."""
    names = {name for name in RUN if table[name].n_unique() > 1}
    names -= {name for name in ("task", "score_name") if follows(table, name, ["target"])}
    names -= (
        {"settings"} if follows(table, "settings", [name for name in RUN if name != "settings"]) else set()
    )
    names |= {name for name in ("test_on", "control") if table[name].count()}
    names |= {"target"} if (table["target"] != FIRST_AIM["target"]).any() else set()
    return [name for name in RUN if name in names]


def shots_text(count: int) -> str:
    return f"{count} shot{'s' * (count != 1)}"


def dataset_text(row: Mapping[str, Any]) -> str:
    return f"{row['dataset']}" + (f", tested on {row['test_on']}" if row["test_on"] else "")


def recipe_text(row: Mapping[str, Any], names: list[str], after: str = "") -> str:
    """Return words such as "age, ridge, 5 shots, seed 1", for the recipe's columns that are in `names`.

    They come `after` a name, which may already say what control it is, as "resnet-untrained" does.
    """
    controls = (row.get("control") or "").split(", ")
    parts = {
        "target": row.get("target"),
        "task": row.get("task"),
        "score_name": row.get("score_name") and SCORES[row["score_name"]].words,
        "solver": row.get("solver"),
        "shots": "all rows" if row.get("shots") is None else shots_text(row["shots"]),
        "seed": None if row.get("seed") is None else f"seed {row['seed']}",
        "folds": row.get("folds") and f"{row['folds']} folds",
        "settings": row.get("settings"),
        "test_on": row.get("test_on") and f"tested on {row['test_on']}",
        "control": ", ".join(control for control in controls if control not in after),
    }
    return ", ".join(text for name, text in parts.items() if name in names and text)
