"""What the backbones' variables do to % retained: the paired tests and SHAP Slope that they allow."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field

import polars as pl

from tunnelprobe.analysis.paired import compare
from tunnelprobe.analysis.recipes import AIM, SOLVING, varying
from tunnelprobe.analysis.results import Results
from tunnelprobe.analysis.rows import level_text
from tunnelprobe.analysis.slopes import shap_slope
from tunnelprobe.analysis.tunnel import METRIC_COLUMNS, with_variables
from tunnelprobe.errors import InputError, TunnelprobeWarning, warn
from tunnelprobe.progress import Progress

_MIN_BACKBONES_FOR_SHAP = 8
_MOST_LEVELS_COMPARED = 6


@dataclass
class Effects:
    """Tables from `compare` and `shap_slope`. Nobody asked for them, so their warnings are `remarks`."""

    comparisons: list[pl.DataFrame] = field(default_factory=list)
    slopes: list[pl.DataFrame] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def find_effects(
    ood: pl.DataFrame, results: Results, *, paired: bool, shap: bool, progress: Progress | None
) -> Effects:
    """`ood` has the metrics of the OOD curves. Only the first probe recipe among them is used."""
    found = Effects()
    variables = [c.name for c in results.variables.drop("backbone") if c.drop_nulls().n_unique() > 1]
    variables = [name for name in variables if name not in METRIC_COLUMNS]
    if not (variables and ood["retained"].count() and (paired or shap)):
        return found
    rows = with_variables(ood, results).drop_nulls("retained")
    named = [*SOLVING[:3], *(name for name in varying(ood) if name in AIM)]
    first = rows.sort(pl.col("control", "test_on").is_not_null(), maintain_order=True).head(1)
    rows = rows.join(first, on=[*SOLVING[:3], *AIM], how="semi", nulls_equal=True)
    with warnings.catch_warnings(record=True, action="always", category=TunnelprobeWarning) as caught:
        if rows.height < ood["retained"].count():
            kept = ", ".join(f"{n} {level_text(rows[n][0])}" for n in named if rows[n][0] is not None)
            warn(f"These use one probe recipe only: {kept}.")
        if paired:
            found.comparisons = _compare_each(rows, variables)
        if shap and rows["backbone"].n_unique() >= _MIN_BACKBONES_FOR_SHAP:
            with suppress(InputError):  # such as a target that never varies
                found.slopes = [
                    shap_slope(rows, target="retained", variables=variables, resamples=25, progress=progress)
                ]
    found.remarks += dict.fromkeys(str(w.message) for w in caught if w.category is TunnelprobeWarning)
    return found


def _compare_each(rows: pl.DataFrame, variables: list[str]) -> list[pl.DataFrame]:
    """Test each variable for which there are backbones that agree in every other."""
    settable = [name for name in variables if name != "overparameterization"]  # follows from the others
    tests = []
    for name in settable:
        if rows[name].n_unique() <= _MOST_LEVELS_COMPARED:
            match = [*(other for other in settable if other != name), "dataset"]
            for same_id in (["id_dataset"], []):
                with suppress(InputError):  # no pairs, or ambiguous ones: a job for `compare`
                    tests.append(
                        compare(rows, vary=name, match=match + same_id, metric="retained", unit="backbone")
                    )
                    if not same_id:
                        warn(f'The backbones paired for "{name}" also differ in their ID dataset.')
                    break
    return tests
