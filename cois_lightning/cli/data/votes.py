"""`cois data votes`: aggregate raters' annotations into one label for each image."""

import argparse
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cois_lightning.cli.arguments import Subparsers, parse_comma_separated
from cois_lightning.data.labels.column_detection import CLI_OPTION_NAMES, is_single_rater_column
from cois_lightning.errors import UserError, format_count
from cois_lightning.storage.cell_text import parse_number
from cois_lightning.storage.csv_writer import write_output_csv

if TYPE_CHECKING:
    from cois_lightning.data.labels.annotations import AnnotatedImage
    from cois_lightning.data.labels.label_table import LabelTable

_RESULT_COLUMNS = ("image", "label", "agreeing")
_DEFAULT_MIN_VOTES = 2


def add_parser(subparsers: Subparsers) -> None:
    """Register `cois data votes`.

    Args:
        subparsers: The subcommands of `cois data`.
    """
    parser = subparsers.add_parser(
        "votes", help="aggregate raters' annotations into labels by majority vote"
    )
    parser.add_argument("scores", type=Path, help="a table with a row or a column for each rater")
    parser.add_argument("--out", type=Path, required=True, help="the CSV file to write")
    parser.add_argument(
        "--agree",
        type=int,
        metavar="N",
        help="the minimum number of raters who must agree "
        "(default: a majority of the image's raters, and at least two)",
    )
    parser.add_argument("--image-column", metavar="NAME", help="the image column of the table")
    parser.add_argument(
        "--label-column", metavar="NAMES", help="the label column, or one for each rater: a,b,c"
    )
    parser.add_argument(
        "--classes", metavar="NAMES", help="the possible labels, in order: low,mid,high"
    )
    parser.add_argument("--missing", metavar="CODES", help="the codes of a missing label: 99,-1")
    parser.add_argument(
        "--encoding",
        metavar="NAME",
        help="the encoding of a table that is not Unicode, such as cp1252",
    )
    parser.set_defaults(run=_run_votes)


def _run_votes(args: argparse.Namespace) -> None:
    """Write the images on which enough raters agree, and print the agreement and the counts."""
    from cois_lightning.data.labels.label_scale import LabelScale, pad_with_nan
    from cois_lightning.evaluation.agreement import compute_krippendorff_alpha

    if args.agree is not None and args.agree < 1:
        raise UserError(f"--agree is {args.agree}, but must be at least 1.")
    label_table = _read_annotation_table(args)
    items = list(label_table.group_rows_by_image().values())
    annotations = [annotation for item in items for annotation in item.annotations.values()]
    if not annotations:
        raise UserError(
            f"{args.scores} has no annotations in {', '.join(label_table.label_columns)}."
        )

    # Numbers are read as ordered classes, since a vote needs discrete values.
    label_kind = "auto" if parse_number(annotations[0].text) is None else "steps"
    scale = LabelScale.infer(
        annotations,
        label_kind,
        parse_comma_separated(args.classes) or None,
        remedy="list the classes in --classes",
        missing_option="--missing=",
    )
    class_indices_by_item = [
        scale.encode_annotations(list(item.annotations.values())) for item in items
    ]

    rater_count = max(map(len, class_indices_by_item))
    rater_columns = [f"rater_{number}" for number in range(1, rater_count + 1)]
    output_rows = []
    dropped_lines = []
    for item, class_indices in zip(items, class_indices_by_item, strict=True):
        votes = [scale.classes[int(class_index)] for class_index in class_indices]
        label = _find_majority_label(votes, args.agree)
        if label:
            output_rows.append(_build_output_row(item, label, votes, rater_columns))
        else:
            dropped_lines.append(f"  {item.image}: {', '.join(votes) or 'no annotations'}")
    metadata_columns = _find_metadata_columns(label_table, items)
    output_columns = [*_RESULT_COLUMNS, *rater_columns, *metadata_columns]
    write_output_csv(args.out, output_columns, output_rows, args.scores)

    annotation_count_text = format_count(len(annotations), "annotation")
    print(f"{annotation_count_text} for {format_count(len(items), 'image')}, read as {scale}.")
    agreement = compute_krippendorff_alpha(
        pad_with_nan(class_indices_by_item), scale.measurement_level
    )
    if agreement is not None:
        print(f"Krippendorff's alpha ({scale.measurement_level}), over all images: {agreement:.3f}")
    print(f"Kept {len(output_rows)} ({len(output_rows) / len(items):.1%}) in {args.out}:")
    label_counts = Counter(row["label"] for row in output_rows)
    for label in scale.classes:
        print(f"  {label}: {label_counts[label]}")
    if dropped_lines:
        print(f"Dropped {len(dropped_lines)}, on which too few agree:", *dropped_lines, sep="\n")


def _read_annotation_table(args: argparse.Namespace) -> LabelTable:
    """Read the raters' table. Any column may be copied to the output, so all must decode."""
    from cois_lightning.data.labels.label_table import LabelTable

    missing_codes = args.missing.split(",") if args.missing else []
    label_table = LabelTable(
        args.scores,
        args.image_column,
        args.label_column,
        CLI_OPTION_NAMES,
        missing_codes=missing_codes,
        encoding=args.encoding,
    )
    label_table.check_decoded(label_table.records.columns)
    return label_table


def _find_majority_label(votes: Sequence[str], min_votes: int | None) -> str | None:
    """Return the most frequent of `votes`, or None if it is tied or has fewer than `min_votes`.

    Without `min_votes`, it needs an absolute majority and at least two votes.
    """
    if not votes:
        return None
    (top_label, top_count), *other_labels = Counter(votes).most_common()
    is_tied = any(vote_count == top_count for _, vote_count in other_labels)
    required_count = min_votes or max(_DEFAULT_MIN_VOTES, len(votes) // 2 + 1)
    if is_tied or top_count < required_count:
        return None
    return top_label


def _build_output_row(
    item: AnnotatedImage, label: str, votes: Sequence[str], rater_columns: Sequence[str]
) -> dict[str, Any]:
    """Return the cells of the image's first input row, with its label and each rater's vote.

    The column `agreeing` has the number of `votes` for `label`.
    """
    first_row = item.rows[min(item.rows)]
    result_cells = {"image": item.image, "label": label, "agreeing": votes.count(label)}
    rater_cells = dict(zip_longest(rater_columns, votes, fillvalue=""))
    return {**first_row, **result_cells, **rater_cells}


def _find_metadata_columns(label_table: LabelTable, items: Sequence[AnnotatedImage]) -> list[str]:
    """Return the other columns, such as tags or a user, that are constant within each image.

    The image, label and rater columns, and any that `_RESULT_COLUMNS` names, are excluded.
    """
    used_columns = {
        *_RESULT_COLUMNS,
        label_table.image_column,
        label_table.rater_column,
        *label_table.label_columns,
    }
    return [
        column
        for column in label_table.records.columns
        if column not in used_columns
        and not is_single_rater_column(column)
        and all(_is_constant(item, column) for item in items)
    ]


def _is_constant(item: AnnotatedImage, column: str) -> bool:
    """Return whether all rows of one image have the same cell in `column`."""
    distinct_cells = {row[column] for row in item.rows.values()}
    return len(distinct_cells) == 1
