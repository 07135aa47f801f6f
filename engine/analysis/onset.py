"""From which step of a training its tunnel is beyond noise."""

from collections.abc import Iterator
from itertools import groupby

import polars as pl

from tunnelprobe.analysis import claims
from tunnelprobe.analysis.recipes import RECIPE, in_order, recipe_text, varying
from tunnelprobe.analysis.tunnel import Measures, per_backbone
from tunnelprobe.errors import some_of


def by_step(table: pl.DataFrame, measures: Measures) -> pl.DataFrame:
    """The rows that are of a training's steps, in order, with the run's name as `backbone`, and `step`."""
    rows = table.join(measures.results.steps, on="backbone").with_columns(backbone="run").drop("run")
    return rows.sort(*in_order("backbone"), "step", maintain_order=True)


def onsets(measures: Measures) -> Iterator[str]:
    """A tunnel starts where its verdict holds up to the last step, so many steps give no more false ones."""
    steps = measures.results.steps
    ood = measures.cases.filter(~pl.col("is_id")).join(
        steps, on="backbone", how="semi", maintain_order="left"
    )
    if ood.height:
        runs = by_step(per_backbone(ood, measures.mean_probes), measures)
        names, with_id = varying(runs), set(by_step(measures.cases.filter("is_id"), measures)["backbone"])
        for rows in runs.partition_by("backbone", *RECIPE):
            first = rows.row(0, named=True)
            run = first["backbone"] + (
                f" ({recipe})" if (recipe := recipe_text(first, names, after=first["backbone"])) else ""
            )
            yield " ".join(_sentences(run, rows, first["backbone"] in with_id))
    for lost in steps.join(measures.cases, on="backbone", how="anti").sort("run", "step").partition_by("run"):
        yield f"{lost['run'][0]} has no scores at {_listed(lost['step'], lost['step'].is_null())}."


def _listed(steps: pl.Series, joined: pl.Series) -> str:
    """Such as "steps 0 to 3, 7". Only steps that are `joined` to the one before make a range."""
    spans: list[list[int]] = []
    for step, follows in zip(steps, joined, strict=True):
        if follows and spans:
            spans[-1][1:] = [step]
        else:
            spans.append([step])
    return f"step{'s' * (len(steps) > 1)} {some_of((' to '.join(map(str, span)) for span in spans), 6)}"


def _sentences(run: str, rows: pl.DataFrame, has_id: bool) -> Iterator[str]:
    def having(verdict: str, among: pl.DataFrame = rows) -> str | None:
        holds = among["verdict"] == verdict
        return _listed(among["step"].filter(holds), holds.shift().filter(holds)) if holds.any() else None

    verdicts, last = rows["verdict"].to_list(), rows["step"][-1]
    lasting = len(list(next(groupby(reversed(verdicts)))[1])) * (verdicts[-1] == claims.TUNNEL)
    earlier = having(claims.TUNNEL, rows.head(rows.height - lasting))
    if lasting == 1:
        yield f"The tunnel of {run} is beyond noise at its last step, {last}, and not at the one before."
    elif lasting:
        yield f"The tunnel of {run} is beyond noise from step {rows['step'][-lasting]} to its last, {last}."
    else:
        yield f'No lasting tunnel is claimed for {run}: its last step, {last}, reads "{verdicts[-1]}".'
    if earlier:
        yield f"One shows at {earlier} and does not last; among many steps, that can be chance."
    if falling := having(claims.ID_FALLS):
        yield f"At {falling} the ID curve falls too, as an untrained network's does, which is no tunnel."
    if not has_id and claims.TUNNEL in verdicts:
        yield "No ID set was probed, so an early drop cannot be told from that of an untrained network."
