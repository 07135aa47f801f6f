"""From the probes of a study's backbones to its tables and reports."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import polars as pl

from tunnelprobe.analysis.compression import MEASURES
from tunnelprobe.analysis.metrics import (
    Measures,
    measure,
    metrics,
    metrics_table,
    read_curves,
    with_variables,
)
from tunnelprobe.analysis.paired import compare
from tunnelprobe.analysis.ranking import rank_backbones
from tunnelprobe.analysis.recipes import mismatched_rows_sentences
from tunnelprobe.analysis.slopes import shap_slope
from tunnelprobe.cluster import Job
from tunnelprobe.errors import some_of, warn
from tunnelprobe.files import printable
from tunnelprobe.monitoring.history import TABLE_FILE
from tunnelprobe.options.parsing import as_names
from tunnelprobe.probes.store.entries import store_beside
from tunnelprobe.report.page import write_report
from tunnelprobe.study.description import Study
from tunnelprobe.study.folder import StudyFolder
from tunnelprobe.study.grids import StudyBackbone
from tunnelprobe.study.keys import Table, at_key, numbered
from tunnelprobe.tables.reader import read_table
from tunnelprobe.tables.upgrading import with_place_variables_renamed
from tunnelprobe.tables.writer import write_table


@dataclass
class StudyOutputs:
    """The writer of a study's outputs, from whatever part of its work has succeeded."""

    study: Study
    folder: StudyFolder
    fitted: set[tuple[str, str]]  # each backbone and dataset whose probes are there
    ranked: set[str]  # the backbones whose layers' ranks are there
    monitored: set[str]  # the backbones whose monitors had the data and options of today's file
    _written: dict[str, list[pl.DataFrame]] = field(default_factory=dict, init=False)  # by the file's stem

    def jobs(self) -> list[Job]:
        """Return a job for each output, so that one which fails does not stop the others."""
        after_probes = ("probes.parquet",)
        after_metrics = ("metrics.csv",)
        jobs = [
            Job("probes.parquet", self._write_probes),
            Job("metrics.csv", self._write_metrics, after=after_probes),
            Job("backbones.csv", self._write_backbones, after=after_metrics),
        ]
        if len({backbone.run for backbone in self.study.backbones}) > 1:
            jobs.append(Job("ranking.csv", self._write_ranking, after=after_probes))
        for key, options in numbered("compare", self.study.comparisons):
            jobs.append(Job(key, partial(self._write_comparison, key, options), after=after_metrics))
        for key, options in numbered("shap", self.study.slopes):
            jobs.append(Job(key, partial(self._write_slopes, key, options), after=after_metrics))
        jobs.append(Job("report.html", self._write_report, after=after_probes))
        if self._with_monitors:
            jobs.append(Job("steps.html", self._write_steps))
        return jobs

    @property
    def _probes_path(self) -> Path:
        return self.folder.root / "probes.parquet"

    @property
    def _with_monitors(self) -> list[StudyBackbone]:
        return [backbone for backbone in self.study.backbones if backbone.monitor.get("monitor")]

    @cached_property
    def _measures(self) -> Measures:
        return measure(read_curves(self._probes_path), bootstrap=True)

    def _write_probes(self) -> None:
        """Gather every backbone's probes into one table."""
        tables = []
        for backbone in self.study.backbones:
            for dataset in self.study.fitted_datasets(backbone):
                if (backbone.name, dataset) in self.fitted:
                    tables.append(self._read_probes(backbone, self.folder.probes(backbone.name, dataset)))
        write_table(stack(tables), self._probes_path)

    def _read_probes(self, backbone: StudyBackbone, path: Path) -> pl.DataFrame:
        """Return one table of probes with its backbone's variables. A checkpoint's get its ranks too."""
        table = with_place_variables_renamed(pl.read_parquet(path, glob=False)).with_columns(
            *backbone_columns(backbone, backbone.variables), store=pl.lit(printable(store_beside(path)))
        )
        is_checkpoint = backbone.run != backbone.name
        if not is_checkpoint or backbone.name not in self.ranked:
            return table
        ranks = pl.read_parquet(self.folder.compression(backbone.name), glob=False)
        ranks = ranks["dataset", "layer", *MEASURES]
        return table.join(ranks, on=["dataset", "layer"], how="left", maintain_order="left")

    def _write_metrics(self) -> None:
        self._append("metrics", [metrics_table(self._measures, by_backbone=False, pool_seeds=False)])
        for text in mismatched_rows_sentences(self._measures.cases):
            warn(text)

    def _write_backbones(self) -> None:
        self._append("backbones", [metrics_table(self._measures, by_backbone=True, pool_seeds=False)])

    def _write_ranking(self) -> None:
        """Rank the backbones. A grid may vary a dataset's rows on purpose, and that dataset is left out."""
        last = self._measures.at_last_steps()
        ranking = rank_backbones(last)
        if ranking.height:
            self._append("ranking", [with_variables(ranking, last.results)])

    def _write_comparison(self, key: str, options: Table) -> None:
        with at_key(key):
            result = compare(self._written["metrics"][0], **{"metric": "retained"} | options)
        self._append("compare", [result])

    def _write_slopes(self, key: str, options: Table) -> None:
        """Find SHAP Slope for each target that one `[[shap]]` table names."""
        results = []
        with at_key(key):
            for target in as_names(options.get("target", "retained")):
                keywords: Table = options | {"target": target}
                results.append(shap_slope(self._written["metrics"][0], **keywords))
        self._append("shap", results)

    def _append(self, stem: str, tables: list[pl.DataFrame]) -> None:
        """Add some tables to an output, and write all that it has so far."""
        self._written.setdefault(stem, []).extend(tables)
        write_table(pl.concat(self._written[stem]), self.folder.root / f"{stem}.csv")

    def _write_report(self) -> None:
        """Write the page. The ranks that it shows for a run of checkpoints are those of the last."""
        path_by_run = {}
        for backbone in self.study.backbones:
            if backbone.name in self.ranked:
                path_by_run[backbone.run] = self.folder.compression(backbone.name)
        ranks = [read_table(path).with_columns(backbone=pl.lit(run)) for run, path in path_by_run.items()]
        write_report(
            self._probes_path,
            self.folder.root / "report.html",
            title=self.study.title,
            compression=ranks,
            comparisons=self._written.get("compare", []),
            slopes=self._written.get("shap", []),
            **self.study.report,
        )

    def _write_steps(self) -> None:
        """Gather the monitors' probes into one table, with a report and metrics of its own."""
        tables = []
        lacking = []
        for backbone in self._with_monitors:
            if backbone.name in self.monitored:
                tables.append(self._read_probes(backbone, self.folder.backbone(backbone.name) / TABLE_FILE))
            else:
                lacking.append(backbone.name)
        if lacking:
            warn(
                f"The steps leave out {some_of(lacking, 3)}: trained with no monitor, or with one of other "
                "data or options, whose table stays in backbones/. To monitor again, train in a new folder."
            )
        if not tables:
            return
        root = self.folder.root
        steps = root / "steps.parquet"
        write_table(stack(tables), steps)
        write_report(steps, root / "steps.html", title=self.study.title, effects=False, **self.study.report)
        metrics(steps, out=root / "steps.csv")


def backbone_columns(backbone: StudyBackbone, variables: Table) -> list[pl.Expr]:
    """Return the columns that all of a backbone's rows share: its name, its ID dataset and its variables."""
    return [
        pl.lit(backbone.run, pl.String).alias("backbone"),
        pl.lit(backbone.id, pl.String).alias("id_dataset"),
        *(pl.lit(value).alias(name) for name, value in variables.items()),
    ]


def stack(tables: list[pl.DataFrame]) -> pl.DataFrame:
    """Return the tables of several backbones as one. A backbone that never set `random_init` has it false."""
    table = pl.concat(tables, how="diagonal_relaxed")
    if "random_init" in table:
        table = table.with_columns(pl.col("random_init").fill_null(False))
    return table
