"""Export the tables of a report as CSV, Markdown and LaTeX."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace

from cois_lightning.report.dataset_groups import DatasetGroup, describe_protocol
from cois_lightning.report.latex_unicode import guard_unicode_characters
from cois_lightning.report.metric_specs import DISTRIBUTION_METRIC_TITLES, METRIC_TITLES
from cois_lightning.report.published_results import PUBLISHED_RESULTS
from cois_lightning.report.table_model import ReportTable
from cois_lightning.report.variants import Variant
from cois_lightning.storage.csv_writer import format_csv

_METRICS_WITH_INTERVALS = (
    *("accuracy", "balanced_accuracy", "macro_f1", "auc"),
    *("pearson", "spearman", "mean_absolute_error", "root_mean_squared_error"),
)
_METRICS_WITHOUT_INTERVALS = (
    *("majority_accuracy", "constant_mean_absolute_error", "weighted_kappa"),
    *("leaked_test_images", "seen_images"),
)
_MAIN_CSV_COLUMNS = (
    *("method", "data", "source", "encoder", "trained_layers", "control", "settings"),
    *("settings_tried", "seeds", "split", "validation_accuracy", "validation_pearson"),
    *(metric + suffix for metric in _METRICS_WITH_INTERVALS for suffix in ("", "_low", "_high")),
    "accuracy_sd_over_seeds",
    *_METRICS_WITHOUT_INTERVALS,
    "search_trials",
)
_STD_SUFFIX = "_sd_over_seeds"
_CSV_DECIMALS = 6
_MAX_FILE_STEM_LENGTH = 60
_MAX_BLOCK_COLUMN_COUNT = 4
_MAX_UNWRAPPED_LABEL_LENGTH = 48  # characters
_LATEX_ESCAPES = {
    **{ord(character): f"\\{character}" for character in "&%$#_{}"},
    # After a line break, LaTeX would read these as its options.
    **{ord(character): f"{{{character}}}" for character in "[]*"},
    ord("\\"): r"\textbackslash{}",
    ord("~"): r"\textasciitilde{}",
    ord("^"): r"\textasciicircum{}",
    ord("<"): r"\textless{}",
    ord(">"): r"\textgreater{}",
    ord("|"): r"\textbar{}",
    ord("±"): r"$\pm$",
}
# Underscores within a word, and brackets that make no link, need no escape.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(:\[]|^[^\w\s]")


def export_tables(
    datasets: Sequence[DatasetGroup],
    main_table: ReportTable,
    detail_tables: Iterable[tuple[str, ReportTable]],
) -> dict[str, str]:
    """Render every table of a report in all three formats.

    Args:
        datasets: The groups of runs, from which `table.csv` is computed.
        main_table: The table of methods by datasets.
        detail_tables: Each other table, after the title of its dataset or "" if it has none.

    Returns:
        The text of each file, by its path relative to the report's directory.
    """
    files = {"table.csv": _render_main_csv(datasets)}
    tables_by_stem = {"table": main_table}
    for dataset_title, table in detail_tables:
        stem = _make_file_stem(f"{dataset_title} {table.name}", tables_by_stem)
        full_title = ": ".join(filter(None, (dataset_title, table.title)))
        tables_by_stem[stem] = replace(table, title=full_title)
        files[f"{stem}.csv"] = _render_csv(table)
    for stem, table in tables_by_stem.items():
        files[f"{stem}.md"] = _render_markdown(table)
        files[f"{stem}.tex"] = render_latex(table)
    return files


def _make_file_stem(name: str, used_stems: Container[str]) -> str:
    """Return `tables/` and a slug of `name`, with a number if that is among `used_stems`."""
    slug = "-".join(re.findall(r"[^\W_]+", name.lower()))[-_MAX_FILE_STEM_LENGTH:]
    stem = f"tables/{slug}"
    number = 1
    while stem in used_stems:
        number += 1
        stem = f"tables/{slug}-{number}"
    return stem


def _render_main_csv(datasets: Sequence[DatasetGroup]) -> str:
    """Return `table.csv`: a line for each method and dataset, with scores as fractions."""
    records = []
    for dataset in datasets:
        for variant in dataset.best_variants.values():
            records.append(_make_measured_record(dataset, variant))
        records += _make_published_records(dataset)
    metric_columns = [
        metric + suffix for metric in _list_metrics(datasets) for suffix in ("", _STD_SUFFIX)
    ]
    columns = list(dict.fromkeys([*_MAIN_CSV_COLUMNS, *metric_columns]))
    rows = [[record.get(column) for column in columns] for record in records]
    return format_csv([columns, *rows])


def _list_metrics(datasets: Sequence[DatasetGroup]) -> list[str]:
    """Return the names of all built-in metrics, and of the custom metrics of `datasets`."""
    custom_metrics = [name for dataset in datasets for name in dataset.custom_metrics]
    return [*METRIC_TITLES, *DISTRIBUTION_METRIC_TITLES, *custom_metrics]


def _make_measured_record(dataset: DatasetGroup, variant: Variant) -> dict[str, object]:
    """Return the line of `table.csv` for a method's best variant."""
    method = variant.method
    trial_count = dataset.count_trials(method)
    record: dict[str, object] = {
        "method": method.title,
        "data": dataset.title,
        "source": "measured",
        "encoder": method.encoder,
        "trained_layers": method.trained_layers,
        "control": ", ".join(method.controls),
        "settings": variant.settings_label,
        "settings_tried": max(dataset.count_variants(method), trial_count),
        "search_trials": trial_count or None,
        "seeds": variant.seed_count,
        "split": describe_protocol(variant.runs[0]),
        "validation_accuracy": variant.compute_mean("validation", "accuracy"),
        "validation_pearson": variant.compute_mean("validation", "pearson"),
    }
    for metric in (*_list_metrics([dataset]), *_METRICS_WITHOUT_INTERVALS):
        record[metric] = variant.compute_mean(metric)
        record[metric + _STD_SUFFIX] = variant.compute_std(metric)
    for metric in _METRICS_WITH_INTERVALS:
        if bounds := variant.compute_interval(metric):
            record[f"{metric}_low"], record[f"{metric}_high"] = bounds
    return {
        column: round(value, _CSV_DECIMALS) if isinstance(value, float) else value
        for column, value in record.items()
    }


def _make_published_records(dataset: DatasetGroup) -> Iterator[dict[str, object]]:
    """Yield a line of `table.csv` for each published result on the dataset."""
    for result in PUBLISHED_RESULTS:
        printed_score = result.get_score(dataset.runs[0])
        if not printed_score:
            continue
        scale = 1 if result.metric == "auc" else 100
        yield {
            "method": result.method,
            "data": dataset.title,
            "source": f"quoted from {result.source}",
            result.metric: round(float(printed_score) / scale, _CSV_DECIMALS),
        }


def _to_text_rows(
    table: ReportTable, escape: Callable[[str], str], bold_format: str
) -> list[list[str]]:
    """Return the escaped header and rows, with each cell's interval and note in its text."""
    header = [escape(text) for text in (*table.labels, *table.columns)]
    body = [
        [
            (bold_format if cell.is_bold else "%s") % escape(str(cell))
            for cell in (*row.labels, *row.cells)
        ]
        for row in table.rows
    ]
    return [header, *body]


def _render_csv(table: ReportTable) -> str:
    """Return a table as CSV, with separate columns for its deviations, bounds and notes."""
    columns = [
        [header, *(str(row.labels[index]) for row in table.rows)]
        for index, header in enumerate(table.labels)
    ]
    for index, header in enumerate(table.columns):
        cells = [row.cells[index] for row in table.rows]
        columns.append([header, *(cell.text for cell in cells)])
        optional_columns = {
            "sd": [cell.std for cell in cells],
            "low": [cell.interval[0] if cell.interval else "" for cell in cells],
            "high": [cell.interval[1] if cell.interval else "" for cell in cells],
            "note": [cell.note for cell in cells],
        }
        for suffix, values in optional_columns.items():
            if any(values):
                columns.append([f"{header} {suffix}", *values])
    return format_csv(zip(*columns, strict=True))


def _render_markdown(table: ReportTable) -> str:
    """Return a table as Markdown, with its title above and its notes below."""
    header, *body = _to_text_rows(table, _escape_markdown, "**%s**")
    alignments = ["---"] * len(table.labels) + ["---:"] * len(table.columns)
    table_lines = [f"| {' | '.join(row)} |" for row in (header, alignments, *body)]
    title_lines = [f"**{_escape_markdown(table.title)}**", ""] if table.title else []
    note_lines = [f"- {_escape_markdown(note)}" for note in table.notes]
    return "\n".join([*title_lines, *table_lines, "", *note_lines, ""])


def _escape_markdown(text: str) -> str:
    """Collapse whitespace, and put a backslash before each special ASCII character."""
    single_line = " ".join(text.split())
    return _MARKDOWN_SPECIAL.sub(
        lambda match: f"\\{match[0]}" if match[0].isascii() else match[0], single_line
    )


def render_latex(table: ReportTable) -> str:
    """Return a table as a LaTeX float, with its title and notes in the caption."""
    text_rows = _to_text_rows(table, _escape_latex, r"\textbf{%s}")
    for row in text_rows[1:]:
        if len(row[0]) > _MAX_UNWRAPPED_LABEL_LENGTH:  # or the whole table would shrink to fit it
            row[0] = rf"\parbox[t]{{18em}}{{\raggedright {row[0]}\strut}}"
    column_count = len(table.columns)
    if table.can_wrap:
        column_count = min(column_count, _MAX_BLOCK_COLUMN_COUNT)
    sentences = [f"{table.title}.", *table.notes] if table.title else table.notes
    caption = _escape_latex(" ".join(sentences))
    alignments = "l" * len(table.labels) + "r" * column_count
    lines = [
        r"% Needs \usepackage{booktabs}. With graphicx too, a wide table shrinks to fit.",
        rf"\begin{{table}}\centering\small\caption{{{caption}}}",
        rf"\sbox0{{\begin{{tabular}}{{{alignments}}}",
        *_make_latex_blocks(text_rows, len(table.labels), column_count),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
        r"\ifdefined\resizebox\ifdim\dimexpr\ht0+\dp0>.85\textheight"
        r"\sbox0{\resizebox*{!}{.85\textheight}{\usebox0}}\fi\fi",
        r"\usebox0\end{table}",
    ]
    return "\n".join([*lines, ""])


def _make_latex_blocks(
    text_rows: Sequence[list[str]], label_count: int, column_count: int
) -> Iterator[str]:
    """Yield the lines of a header and a body for each `column_count` numeric columns.

    Each block repeats the first `label_count` cells of `text_rows`, whose first row is the header.
    """
    starts = range(label_count, len(text_rows[0]), column_count) if column_count else [label_count]
    for start in starts:
        block_rows = [row[:label_count] + row[start : start + column_count] for row in text_rows]
        header, *body = [" & ".join(row) + r" \\" for row in block_rows]
        yield r"\toprule" if start == label_count else r"\midrule[\heavyrulewidth]"
        yield from (header, r"\midrule", *body)


def _escape_latex(text: str) -> str:
    """Collapse whitespace, and escape the characters that LaTeX would interpret."""
    return guard_unicode_characters(" ".join(text.split()).translate(_LATEX_ESCAPES))
