"""Reference implementations of the regression metrics."""

from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import mean_absolute_error, root_mean_squared_error


def compute_reference_metrics(labels, predicted):
    """Return SciPy's and scikit-learn's values, under the names in metrics.json."""
    return {
        "pearson": pearsonr(labels, predicted).statistic,
        "spearman": spearmanr(labels, predicted).statistic,
        "mean_absolute_error": mean_absolute_error(labels, predicted),
        "root_mean_squared_error": root_mean_squared_error(labels, predicted),
    }
