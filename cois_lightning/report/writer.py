"""Assemble a report, and write its self-contained HTML page and its tables and figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cois_lightning.report.baseline import choose_baselines
from cois_lightning.report.dataset_groups import DatasetGroup, group_by_dataset
from cois_lightning.report.detail_tables import (
    build_confusion_tables,
    build_dataset_tables,
    build_detector_table,
    build_run_table,
)
from cois_lightning.report.figures import Figure, FigureCollection
from cois_lightning.report.findings import (
    describe_dataset_finding,
    describe_detector_finding,
    rank_methods,
)
from cois_lightning.report.main_table import build_main_table
from cois_lightning.report.metric_specs import get_column_title
from cois_lightning.report.page_files import write_page_files
from cois_lightning.report.rendering import render_template
from cois_lightning.report.run_discovery import FailedRun, Run
from cois_lightning.report.run_figures import RunFigureBuilder
from cois_lightning.report.table_export import export_tables
from cois_lightning.report.table_model import ReportTable
from cois_lightning.report.variants import Variant
from cois_lightning.runs.run_directory import RunDirectory
from cois_lightning.storage.atomic import write_atomically

REPORT_FILE = "report.html"


def write_run_report(run_directory: RunDirectory, metrics: dict[str, Any]) -> None:
    """Write the page of a single run into its staging directory.

    Args:
        run_directory: The directory of a run whose other results are staged.
        metrics: The content of its `metrics.json`, which is not written yet.
    """
    name = run_directory.path.resolve().name
    run = Run(run_directory.path, name, metrics, run_directory.staging_directory)
    page = _Report([run]).render_page()
    with write_atomically(run_directory.staging_directory / REPORT_FILE) as temp_path:
        temp_path.write_text(page, encoding="utf-8", errors="replace")


def write_report(
    output_directory: Path,
    runs: Sequence[Run],
    failed_runs: Sequence[FailedRun],
    baseline_name: str | None,
) -> None:
    """Write the page, the tables and the figures that compare runs.

    Args:
        output_directory: Where the files go. An earlier report's other files are removed.
        runs: The runs to compare.
        failed_runs: The runs to list as having no results.
        baseline_name: The value of `--baseline`, or None for the first method.

    Raises:
        UserError: If the baseline is unknown or ambiguous, a user's file would be overwritten, or
            the directory is not writable.
    """
    report = _Report(runs, failed_runs, baseline_name, has_files=True)
    files: dict[str, str | bytes] = {
        REPORT_FILE: report.render_page(),
        **report.render_tables(),
        **report.figures.render_files(),
    }
    write_page_files(output_directory, files, ["tables/*", report.figures.file_pattern])


@dataclass(frozen=True)
class _DatasetSection:
    """The part of a report on one dataset."""

    dataset: DatasetGroup
    baseline: Variant | None
    tables: list[ReportTable]
    table_figures: list[Figure | None]
    prediction_figures: list[Figure]
    confusion_tables: list[ReportTable]
    confusion_figures: list[Figure | None]


class _Report:
    """All tables, figures and findings of a report. The templates read its attributes."""

    def __init__(
        self,
        runs: Sequence[Run],
        failed_runs: Sequence[FailedRun] = (),
        baseline_name: str | None = None,
        has_files: bool = False,
    ) -> None:
        """Group the runs, and build the content. With `has_files`, figures have links."""
        self.runs = runs
        self.failed_runs = failed_runs
        self.baseline_name = baseline_name
        self.datasets = group_by_dataset(run for run in runs if run.has_predictions)
        self.has_files = has_files
        self.single_run = runs[0] if len(runs) == 1 and not failed_runs else None
        baselines = choose_baselines(self.datasets, baseline_name)
        rankings = [rank_methods(dataset) for dataset in self.datasets]
        leading_methods = [ranking.leading_methods for ranking in rankings]
        self.main_table = build_main_table(self.datasets, leading_methods)
        self.figures = FigureCollection("report" if has_files else None)
        builder = RunFigureBuilder(self.datasets, self.figures)
        self.sections = []
        self.findings = []
        for dataset, baseline, ranking in zip(self.datasets, baselines, rankings, strict=True):
            tables = build_dataset_tables(dataset, baseline)
            confusion_tables = build_confusion_tables(dataset)
            section = _DatasetSection(
                dataset,
                baseline,
                tables,
                [builder.add_table_figure(dataset, table) for table in tables],
                builder.add_prediction_figures(dataset),
                confusion_tables,
                [builder.add_table_figure(dataset, table) for table in confusion_tables],
            )
            self.sections.append(section)
            self.findings.append(describe_dataset_finding(dataset, ranking, tables))
        self.loss_figures = builder.add_loss_figures(self.single_run) if self.single_run else []
        detector_runs = [run for run in runs if _has_detector_results(run)]
        self.detector_table = build_detector_table(group_by_dataset(detector_runs))
        if self.detector_table.rows and not self.findings:
            self.findings.append(describe_detector_finding(self.detector_table))
        self.run_table = build_run_table(runs)

    @property
    def finished_run_count(self) -> int:
        """The number of distinct run directories in `runs`, without the external models."""
        return len({run.directory for run in self.runs if not run.is_external})

    def render_page(self) -> str:
        """Return the HTML page."""
        return render_template(
            __package__, "page.html", report=self, get_column_title=get_column_title
        )

    def render_tables(self) -> dict[str, str]:
        """Return the text of each exported table, by its relative path."""
        titled_tables = [
            (section.dataset.title, table)
            for section in self.sections
            for table in (*section.tables, *section.confusion_tables)
        ]
        for table in (self.detector_table, self.run_table):
            if table.rows:
                titled_tables.append(("", table))
        return export_tables(self.datasets, self.main_table, titled_tables)


def _has_detector_results(run: Run) -> bool:
    """Return whether the run tested its detector, or trained nothing but a detector."""
    if "detector" not in run.metrics:
        return False
    return "test" in run.metrics["detector"] or not run.has_predictions
