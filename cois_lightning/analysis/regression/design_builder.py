"""Evaluate a formula on the rows of a scores file, for any assignment of labels."""

import numpy as np

from cois_lightning.analysis.regression.covariates import Variable, parse_covariate
from cois_lightning.analysis.regression.expressions import Expression, Reference
from cois_lightning.analysis.regression.formula import RegressionFormula
from cois_lightning.analysis.regression.label_variables import LabelRecords, LabelVariables
from cois_lightning.analysis.scored_images import ScoredImages
from cois_lightning.errors import UserError, format_truncated_list, make_unknown_choice_error
from cois_lightning.evaluation.regression.glm import Design
from cois_lightning.storage.cell_text import normalize_column_name

_OTHER_OUTPUT_NAMES = ("score", "arousal", "emotion", "prediction")


class DesignBuilder:
    """Reads a formula's columns, and drops the rows in which any has no value.

    Args:
        formula: The regression.
        images: The scored images.
        labels: The formula's variables that depend on the label.

    Attributes:
        is_complete: Whether each scored row is retained, `(scored_rows,)`. All row indices of a
            design refer to the retained rows.
        covariates: The value of each factor that doesn't depend on the label, `(rows,)`.
        factors_by_term: Each column's factors by its name, after the first `build_design`.
        notices: Caveats on dropped rows, and on columns that are a model's predictions.

    Raises:
        UserError: If a name is unknown, a column can't be parsed, or no row is complete.
    """

    def __init__(
        self, formula: RegressionFormula, images: ScoredImages, labels: LabelVariables
    ) -> None:
        """Read the columns, and evaluate the factors that don't depend on the label."""
        self._formula = formula
        self._images = images
        self._labels = labels
        self.notices: list[str] = []
        self.factors_by_term: dict[str, list[Expression]] = {}
        columns = self._resolve_columns()
        self.is_complete = np.ones(len(images.row_images), bool)
        self._variables = self._read_complete_rows(columns)
        self.covariates: dict[Expression, Variable] = {}
        for factor in (formula.outcome, *formula.factors):
            if not self.depends_on_label(factor):
                self.covariates[factor] = factor.evaluate(self._variables)
            elif not factor.is_elementwise:
                raise UserError(
                    f"{factor.text} applies C, center or scale to the label, which most rows lack. "
                    "Use the classes' names, or a fixed number as in I(label - 3)."
                )
        self._check_covariates()

    def depends_on_label(self, factor: Expression) -> bool:
        """Return whether `factor` uses a class or the numeric label."""
        return any(reference in self._labels.references for reference in factor.references)

    def build_design(self, records: LabelRecords) -> Design:
        """Evaluate both sides of the formula.

        Args:
            records: Rows with possible labels.

        Returns:
            The design, with one record for each of `records`.
        """
        values = {}
        for factor in (self._formula.outcome, *self._formula.factors):
            if factor in self.covariates:
                values[factor] = self.covariates[factor].select_rows(records.rows)
            else:
                variables = {name: self._get_variable(name, records) for name in factor.references}
                values[factor] = factor.evaluate(variables)
        predictors, self.factors_by_term = self._formula.build_matrix(values, len(records.rows))
        outcomes = values[self._formula.outcome].values
        return Design(predictors, outcomes, records.weights, records.rows)

    def _get_variable(self, reference: Reference, records: LabelRecords) -> Variable:
        """Return the value of a class, the label or a column in each of `records`."""
        if reference in self._variables:
            return self._variables[reference].select_rows(records.rows)
        return Variable(records.values[:, self._labels.references.index(reference)])

    def _resolve_columns(self) -> dict[Reference, str]:
        """Return the column of each reference that isn't a class, and add notices on the names."""
        table = self._images.score_table
        normalized_columns = list(map(normalize_column_name, table.columns))
        columns = {}
        for reference in self._formula.references:
            match_count = normalized_columns.count(normalize_column_name(reference.name))
            if reference in self._labels.references:
                if match_count:
                    self.notices.append(
                        f"{reference.name} in the formula refers to the labels, and not to the "
                        "column of that name. Rename the column to use it."
                    )
            elif not match_count:
                choices = [*self._labels.names, *filter(None, normalized_columns)]
                raise make_unknown_choice_error("class or column", reference.name, choices)
            elif match_count > 1 and table.columns.count(reference.name) != 1:
                raise UserError(f"{match_count} columns are named {reference.name}. Rename one.")
            else:
                columns[reference] = table.resolve_column(reference.name)
        if not self._labels.references:
            raise UserError(
                f"--formula {self._formula.text!r} names no class, so the labels can't correct it. "
                f"Use one of {', '.join(self._labels.names)}, and not the model's own columns."
            )
        self._report_output_columns(list(dict.fromkeys(columns.values())))
        return columns

    def _report_output_columns(self, columns: list[str]) -> None:
        """Add a notice if any of `columns` is a prediction that `cois predict` wrote."""
        table = self._images.score_table
        first_output = table.columns.index(table.find_output_column("prediction") or "")
        output_columns = [
            column
            for column in columns
            if table.columns.index(column) >= first_output
            and ("p_" in column.lower() or column.lower().endswith(_OTHER_OUTPUT_NAMES))
        ]
        if output_columns:
            self.notices.append(
                f"The model's own columns ({', '.join(output_columns)}) are used as they are. The "
                "labels don't correct their errors, which can bias every coefficient."
            )

    def _read_complete_rows(self, columns: dict[Reference, str]) -> dict[Reference, Variable]:
        """Parse `columns`, set `is_complete`, and return the variables in the complete rows."""
        variables = {}
        causes = {}
        for reference, column in columns.items():
            variable, missing_cells = parse_covariate(
                self._images.read_column(column), column, reference.is_categorical
            )
            variables[reference] = variable
            is_missing = np.isnan(variable.values)
            self.is_complete &= ~is_missing
            if missing_cells:
                spellings = format_truncated_list(cell or "empty" for cell in missing_cells)
                causes[column] = f"{is_missing.sum():,} in {column} ({spellings})"
        description = "; ".join(causes.values())
        if not self.is_complete.any():
            raise UserError(
                f"Every row has a missing value: {description}. Remove a column from --formula."
            )
        if causes:
            self.notices.append(
                f"{np.count_nonzero(~self.is_complete):,} of {len(self.is_complete):,} rows are "
                f"dropped for missing values: {description}."
            )
        for reference, variable in variables.items():
            selected = variable.select_rows(self.is_complete)
            variables[reference] = selected.to_categorical() if selected.categories else selected
        return variables

    def _check_covariates(self) -> None:
        """Raise `UserError` if a factor is constant, or if the outcome is categorical."""
        for factor, variable in self.covariates.items():
            if np.ptp(variable.values) == 0:
                raise UserError(
                    f"{factor.text} has the same value in every row. Remove it from --formula."
                )
            if factor is self._formula.outcome and variable.categories:
                name = normalize_column_name(factor.references[0].name)
                raise UserError(
                    f"The outcome {factor.text} has categories "
                    f"({format_truncated_list(map(repr, variable.categories))}), and must be a "
                    f"number, or yes and no. Select one, as in I({name} == "
                    f"{variable.categories[0]!r})."
                )
