"""The answer in plain sentences. The terminal and the report both take theirs from here."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from tunnelprobe.analysis import claims
from tunnelprobe.analysis.advice import SURE, Row, advise, layer_text, scored
from tunnelprobe.analysis.caveats import caveats, method
from tunnelprobe.analysis.intervals import ALPHA
from tunnelprobe.analysis.onset import onsets
from tunnelprobe.analysis.ranking import rank_backbones
from tunnelprobe.analysis.recipes import AIM, RUN, dataset_text, recipe_text, shots_text, varying
from tunnelprobe.analysis.scales import ERRORS
from tunnelprobe.analysis.summary import STRENGTHS
from tunnelprobe.analysis.tunnel import Measures, per_backbone
from tunnelprobe.errors import some_of
from tunnelprobe.scores import SCORES

_MOST_ROWS, _MOST_RUNS = 12, 8  # past this, sentences give way to counts


@dataclass(frozen=True)
class Verdict:
    """Seeds are taken together throughout, and `seed` is null.

    `layers` has a row for each backbone, recipe and dataset, the ID set too: the columns of `metrics`,
    `is_id`, a `reading` of a few words, its `advice` in full, and `sure`, for a gain that is beyond noise.
    `backbones` has the columns of `metrics` per backbone, and a `sentence`. `ranking` has those of `rank`.
    The lists are sentences to show as they are. `caveats` go wherever any of the rest does.
    `onsets` tell of a training's steps, and all else is of its last.
    """

    layers: pl.DataFrame
    backbones: pl.DataFrame
    ranking: pl.DataFrame
    winners: list[str]
    tunnels: list[str]
    onsets: list[str]
    caveats: list[str]
    method: list[str]

    def lines(self, *, advice: bool = True) -> list[str]:
        """For a terminal: the layer to use on each OOD set, if they are few, the tunnels and the caveats."""
        rows = self.layers.filter(~pl.col("is_id"))
        names = varying(rows)
        each = [
            f"{row['dataset']}{f' on {_run_text(row, names)}' if names else ''}: {row['advice']}"
            for row in rows.iter_rows(named=True)
            if advice and rows.height <= _MOST_ROWS
        ]
        return [*each, *self.tunnels, *self.onsets, *self.caveat_lines()]

    def caveat_lines(self) -> list[str]:
        return [f"Caveat: {text}" for text in self.caveats]


def verdict(measures: Measures) -> Verdict:
    onset = list(onsets(measures))
    measures = measures.at_last_steps()
    cases = measures.cases
    advice = [advise(row) for row in cases.iter_rows(named=True)]
    layers = cases.hstack(pl.DataFrame(advice, {"reading": pl.String, "advice": pl.String}, orient="row"))
    backbones = per_backbone(ood := cases.filter(~pl.col("is_id")), measures.mean_probes)
    names = varying(backbones)
    counts = ood.group_by(RUN, maintain_order=True).agg(n_retained=pl.col("retained").count())
    rows = backbones.hstack(counts[["n_retained"]]).iter_rows(named=True)
    sentences = [_tunnel_text(row, _run_text(row, names)) for row in rows]
    ranking = rank_backbones(measures)
    return Verdict(
        layers.with_columns(sure=pl.col("reading") == SURE),
        backbones.with_columns(sentence=pl.Series(sentences, dtype=pl.String)),
        ranking,
        list(_winners(ranking)),
        [*(sentences if len(sentences) <= _MOST_RUNS else _counts(backbones)), *_across_solvers(backbones)],
        onset,
        list(caveats(cases)),
        list(method(cases)),
    )


def _run_text(row: Row, names: list[str]) -> str:
    recipe = recipe_text(row, names, after=row["backbone"])
    return f"{row['backbone']} ({recipe})" if recipe else str(row["backbone"])


def _p_text(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.{3 if p_value < 0.1 else 2}f}"


def _by_the_paper(row: Row) -> str:
    if row["retained"] is None:
        return ""
    sets = f", on average over {row['n_retained']} OOD sets" if row["n_retained"] > 1 else ""
    share, words = f"{row['retained']:.1f}%", SCORES[row["score_name"]].words
    kept = f"Its last layer keeps {share} of the best OOD {words}"
    if row["score_name"] in ERRORS:
        kept = f"Its lowest OOD {words} is {share} of its last layer's"
    return f" {kept}{sets}: {row['strength']}, by the paper's rule."


def _tunnel_text(row: Row, run: str) -> str:
    match row["verdict"]:
        case claims.TUNNEL:
            where = f"an earlier layer beats the last beyond noise on {row['tunnel_on']}"
            return f"{run} has a tunnel: {where} ({_p_text(row['tunnel_p'])}).{_by_the_paper(row)}"
        case claims.NO_DROP:
            return f"{run} has no tunnel: no earlier layer scores better than its last."
        case claims.CONTROL:
            why = "it is a control."
        case claims.BELOW_CHANCE:
            why = "its probes are below chance: their answers run against the labels."
        case claims.NO_DEPTH_ORDER:
            why = "its layers are not in depth order. Choose those of one part with fit --layers."
        case claims.AT_CHANCE if row["above_chance"]:
            why = "where an earlier layer beats the last, the probes are not clearly above chance."
        case claims.AT_CHANCE:
            why = "its probes are not clearly above chance."
        case claims.ID_FALLS:
            why = f"its last layer is worse on the ID set too, {row['id_dataset']}, as an untrained one's is."
        case claims.ONE_DRAW:
            why = f"an earlier layer beats the last, but for one draw of the shots only.{_by_the_paper(row)}"
        case claims.NOISE:
            tried = "layers" + f" and {row['n_datasets']} OOD sets" * (row["n_datasets"] > 1)
            why = f"allowing for the {tried} tried, the drop could be noise ({_p_text(row['tunnel_p'])})."
            why += _by_the_paper(row)
        case _ if row["tunnel_significant"]:
            why = (
                f"an earlier layer beats the last beyond noise, but chance is not known.{_by_the_paper(row)}"
            )
        case _ if row["tunnel_share"] is None:
            why = "it takes probes of the last layer and of an earlier one."
        case _:
            why = f"a drop could not be tested against noise.{_by_the_paper(row)}"
    return f"No tunnel is claimed for {run}: {why}"


def strength_counts(table: pl.DataFrame) -> str:
    return ", ".join(f"{(table['strength'] == name).sum()} {name}" for name in STRENGTHS)


def _counts(backbones: pl.DataFrame) -> Iterator[str]:
    apart = [name for name in varying(backbones) if name != "backbone"]
    for part in backbones.partition_by(apart) if apart else [backbones]:
        recipe = recipe_text(part.row(0, named=True), apart)
        counts = dict(part["verdict"].value_counts().sort("verdict").iter_rows())
        claimed = counts.pop(claims.TUNNEL, 0)
        text = f"Backbones with a tunnel{f' ({recipe})' if recipe else ''}: {claimed} of {part.height}."
        if counts:
            text += f" The others: {', '.join(f'{count} {name}' for name, count in counts.items())}."
        if (measured := part.filter(~pl.col("verdict").is_in(claims.WITHOUT_STRENGTH))).height:
            text += f" By the paper's rule: {strength_counts(measured)}."
        yield text


def _across_solvers(backbones: pl.DataFrame) -> Iterator[str]:
    holds = pl.col("verdict") == claims.TUNNEL
    case, named = ["backbone", "shots", *AIM], [name for name in varying(backbones) if name in AIM]
    tested = backbones.drop_nulls("solver").filter(
        ~pl.col("verdict").is_in([claims.CONTROL, claims.ONE_DRAW, claims.UNTESTED, claims.NO_DEPTH_ORDER])
    )
    table = (
        tested.group_by(*case, "solver", maintain_order=True)
        .agg(holds=holds.all())
        .group_by(case, maintain_order=True)
        .agg(yes=pl.col("solver").filter("holds"), no=pl.col("solver").filter(~pl.col("holds")))
        .filter(pl.col("yes").list.len() + pl.col("no").list.len() > 1)
    )
    if table.height > _MOST_RUNS:
        every, none = (int((table[side].list.len() == 0).sum()) for side in ("no", "yes"))
        some = table.height - every - none
        yield f"A tunnel is shown under every solver in {every} cases, some in {some} and none in {none}."
        return
    for row in table.iter_rows(named=True):
        shots, yes, no = row["shots"], ", ".join(row["yes"]), ", ".join(row["no"])
        run = _run_text(row, named) + ("" if shots is None else f" at {shots_text(shots)}")
        if yes and no:
            yield f"The tunnel of {run} holds under {yes}, but is not shown under {no}."
        elif yes:
            yield f"The tunnel of {run} holds under every solver ({yes})."


def _winners(ranking: pl.DataFrame) -> Iterator[str]:
    """A sentence for each dataset with two or more backbones."""
    if ranking.is_empty():
        return
    leaders = ranking.unique("contest", maintain_order=True).with_columns(seed=None, control=None)
    names = [name for name in varying(leaders.with_columns(backbone=None)) if name != "test_on"]
    for rivals in ranking.partition_by("contest"):
        if rivals.height > 1:
            leader = rivals.row(0, named=True)
            recipe = recipe_text(leader, names)
            yield f"{dataset_text(leader)}{f' ({recipe})' if recipe else ''}: {_winner_text(rivals)}"


def _winner_text(rivals: pl.DataFrame) -> str:
    leader, others = rivals.row(0, named=True), rivals[1:]
    if rivals["above_chance"].any(ignore_nulls=False) is False:
        return "no backbone is clearly above chance."
    layer = layer_text(leader["chosen_layer"], leader["chosen_layer_name"])
    verb = "ties for the lead" if others["rank"][0] == 1 else "leads"
    text = f"{_run_text(leader, ['control'])} {verb} with {scored(leader, 'score')}, at {layer}."
    if others["p_holm"].has_nulls():
        return f"{text} Its lead could not be tested against noise."
    if (close := others.filter(pl.col("p_holm") >= ALPHA)).height:
        return f"{text} It cannot be told from {some_of(close['backbone'], 4)}."
    return f"{text} It beats {others['backbone'][0] if others.height == 1 else 'every other'} beyond noise."
