"""Turn Label Studio's JSON export, which nests annotations in tasks, into a row per annotation."""

import json
from typing import Any

from cois_lightning.storage.cell_text import normalize_column_name
from cois_lightning.storage.records import Records


def is_task_export(records: Records) -> bool:
    """Return whether the table has the columns of Label Studio's tasks."""
    has_task_data = any(name.startswith("data.") for name in records.columns)
    return has_task_data and "annotations" in records.columns


def expand_annotations(records: Records) -> Records:
    """Convert a table of Label Studio tasks to one row per annotation.

    Args:
        records: A table for which `is_task_export` is true.

    Returns:
        The tasks' data, `annotator`, and a column for each answered question. A task without
        annotations has one row, without labels. The rows are numbered from 1.

    Raises:
        UserError: If a task's annotations are not in Label Studio's format.
    """
    data_columns = [name for name in records.columns if name.startswith("data.")]
    rows = []
    for line_number, task in records.rows.items():
        try:
            annotations = json.loads(task["annotations"] or "[]")
            annotation_rows = [
                _flatten_annotation(annotation)
                for annotation in annotations
                if not annotation.get("was_cancelled")
            ]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = "the annotations are not in Label Studio's format."
            raise records.make_error(line_number, cause) from error
        task_data = {name: task[name] for name in data_columns}
        rows += [task_data | annotation_row for annotation_row in annotation_rows or [{}]]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    filled_rows = (dict.fromkeys(columns, "") | row for row in rows)
    return Records(records.path, columns, dict(enumerate(filled_rows, start=1)))


def _flatten_annotation(annotation: dict[str, Any]) -> dict[str, str]:
    """Return an annotation's `annotator`, and its choices or number for each question."""
    annotator = annotation.get("completed_by")
    if isinstance(annotator, dict):
        annotator = annotator.get("id")
    cells = {"annotator": "" if annotator is None else str(annotator)}
    for result in annotation["result"]:
        if result["type"] == "choices":
            cells[normalize_column_name(result["from_name"])] = ",".join(result["value"]["choices"])
        elif result["type"] in ("rating", "number"):
            cells[normalize_column_name(result["from_name"])] = str(result["value"][result["type"]])
    return cells
