"""`cois regress` on a simulated table of posts."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from cois_lightning.analysis.regression.covariates import parse_covariate
from cois_lightning.analysis.regression.formula import RegressionFormula
from cois_lightning.cli import main
from cois_lightning.errors import UserError
from tests.helpers.pages import UNSAFE_TEXT, ParsedPage
from tests.helpers.summaries import CLASSES, LABELS_ARGS, POST_COUNT, parse_column, write_csv

SAMPLE_SIZE = 300
FORMULA = "likes ~ negative + party"


@pytest.fixture
def posts(posts):
    """The posts with covariates and a labeled sample. A negative image adds 0.6 to `likes`."""
    rng = np.random.default_rng(2)
    party = rng.choice(["Blue", "Red"], POST_COUNT)
    likes = 0.6 * (posts.labels == 0) + 0.4 * (party == "Red") + rng.normal(0, 0.4, POST_COUNT)
    posts.columns = {
        "party": party,
        "likes": likes.round(4),
        "shared": (likes + rng.logistic(size=POST_COUNT) > 0.5).astype(int),
        "followers": rng.integers(1, 50_000, POST_COUNT),
        "user": rng.integers(20, size=POST_COUNT),
    } | posts.columns
    posts.write_table()
    posts.write_labels(posts.permutation[:SAMPLE_SIZE])
    return posts


def run_regress(formula, *args):
    """Run `cois regress`, and return its exit status."""
    return main(
        ["regress", "scored.csv", *LABELS_ARGS, "--formula", formula, *args, "--out", "out"]
    )


def fit_formula(posts, formula, *args):
    """Run `cois regress`, assert that it succeeds, and return the rows of coefficients.csv."""
    assert run_regress(formula, *args) == 0
    return posts.output.read_table("coefficients.csv")


def get_error(capsys, formula, *args):
    """Run `cois regress`, assert exit status 2, and return the error message."""
    capsys.readouterr()
    assert run_regress(formula, *args) == 2
    return capsys.readouterr().err.partition("Error: ")[2]


def read_page(posts):
    """Return the source of regression.html, with each run of whitespace as one space."""
    return " ".join(posts.output.read_text("regression.html").split())


def make_frame(posts, class_indices):
    """Return the posts as a data frame, with the indicators of `class_indices`."""
    indicators = {name: (class_indices == index) * 1 for index, name in enumerate(CLASSES)}
    return pd.DataFrame(posts.columns | indicators | {"label": class_indices - 1})


def test_the_correction_recovers_a_planted_effect_that_predictions_attenuate(posts):
    rows = fit_formula(posts, FORMULA, "--cluster", "user")
    assert list(rows[0]) == ["term", "estimate", "low", "high", "uncorrected"]
    assert [row["term"] for row in rows] == ["Intercept", "negative", "party[T.Red]"]
    assert float(rows[1]["uncorrected"]) < float(rows[1]["low"]) < 0.6 < float(rows[1]["high"])
    page = read_page(posts)
    assert "negative is associated with higher values of likes" in page
    assert "They are cluster-robust by user (20 clusters)" in page
    assert "party = Blue" in posts.output.read_text("coefficients.tex")
    assert Path("out/figures/regression-coefficients.pdf").exists()


@pytest.mark.parametrize(
    ("formula", "fit_model"),
    [
        ("np.log1p(followers) ~ negative * C(party, Treatment('Red')) + neutral", smf.ols),
        ("shared ~ label + center(likes) + I(negative * likes ** 2)", smf.logit),
        ("negative ~ 0 + party + np.log(followers)", smf.logit),
    ],
)
def test_a_fully_labeled_table_gives_the_estimates_of_statsmodels(posts, formula, fit_model):
    row_count = 250
    posts.write_table(posts.get_rows()[:row_count])
    posts.write_labels(range(row_count))
    rows = fit_formula(posts, formula)
    predicted = posts.probabilities.argmax(axis=1)
    for column, class_indices in (("estimate", posts.labels), ("uncorrected", predicted)):
        expected = fit_model(formula, make_frame(posts, class_indices)[:row_count]).fit(disp=0)
        actual = {row["term"]: float(row[column]) for row in rows}
        assert actual == pytest.approx(expected.params.to_dict(), rel=1e-5)


def test_a_spreadsheets_formatting_gives_the_same_coefficients(posts):
    expected = fit_formula(posts, "likes ~ negative + party + shared + followers")
    columns = posts.columns
    columns["party"] = [
        f" {name.upper()}" if index % 7 == 6 else name
        for index, name in enumerate(columns["party"])
    ]
    columns["shared"] = np.array(["No", "yes"])[columns["shared"]]
    columns["followers"] = [f"{count:,}" for count in columns["followers"]]
    like_cells = [f"{value:.4f}".replace(".", ",") for value in columns.pop("likes")]
    posts.columns = {"Like Count": like_cells} | columns
    posts.write_table(delimiter=";")
    actual = fit_formula(posts, "`Like Count` ~ Negative + party + shared + followers")
    assert [list(row.values())[1:] for row in actual] == [list(r.values())[1:] for r in expected]


def test_rows_with_missing_values_are_dropped_and_reported(posts):
    is_missing = np.arange(POST_COUNT) % 10 == 0
    complete_rows = [row for index, row in enumerate(posts.get_rows()) if index % 10]
    posts.write_table(complete_rows)
    expected = fit_formula(posts, FORMULA)
    posts.set_column("likes", np.where(is_missing, "NA", posts.columns["likes"].astype(str)))
    assert fit_formula(posts, FORMULA) == expected
    assert "120 of 1,200 rows are dropped for missing values: 120 in likes (NA)" in read_page(posts)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234,5", "'-2,25", ""], [1234.5, -2.25, np.nan]),
        (["1,234", "12", "1\N{NO-BREAK SPACE}000"], [1234, 12, 1000]),
        (["TRUE", "false", "#N/A"], [1, 0, np.nan]),
    ],
)
def test_cells_are_parsed_as_numbers(cells, expected):
    assert_allclose(parse_covariate(pl.Series(cells), "likes")[0].values, expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "20", "1.2K"], "aren't plain numbers: '1.2K'"),
        (["1.234", "12"], "'1.234' in the column likes is ambiguous"),
        (["", " "], "has no values"),
        ([f"text {index}" for index in range(101)], "has 101 categories"),
    ],
)
def test_unusable_cells_are_named(cells, message):
    with pytest.raises(UserError, match=message):
        parse_covariate(pl.Series(cells), "likes")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("like count ~ negative", "as an underscore"),
        ("likes ~ (negative", "Can't parse"),
        ("likes ~ log(negative +)", "Can't parse"),
        ("likes + shared ~ negative", "one outcome"),
        ("negative + party", "one outcome"),
        ("", "one outcome"),
        ("likes ~ negative | party", "without |"),
        ("likes ~ 2:negative", "uses no column"),
        ("likes ~ negative + poly(followers, 2)", "isn't supported"),
        ("likes ~ negative + {party.upper()}", "isn't supported"),
    ],
)
def test_an_invalid_formula_is_rejected(formula, message):
    with pytest.raises(UserError) as error:
        RegressionFormula(formula)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("formula", "args", "message"),
    [
        ("likes ~ negativ", (), "Did you mean 'negative'?"),
        ("likes ~ prediction", (), "names no class"),
        ("party ~ negative", (), "I(party == 'Blue')"),
        ("log(shared) ~ negative", (), "Use log1p"),
        (FORMULA, ("--family", "logistic"), "needs an outcome of 0 or 1"),
        (FORMULA, ("--cluster", "account"), "Too few clusters"),
        ("likes ~ negative + neutral + positive", (), "Collinearity: positive is a linear"),
        ("I(likes > 0.5) ~ negative + likes", (), "is perfectly predicted by likes"),
    ],
)
def test_an_impossible_regression_is_explained(posts, capsys, formula, args, message):
    assert message in get_error(capsys, formula, *args)
    assert not Path("out").exists()


def test_cases_that_the_labels_miss_are_named(posts, capsys):
    party = posts.columns["party"].astype(object)
    party[posts.permutation[-8:]] = "Green"
    posts.set_column("party", party)
    assert "party = Green (0)" in get_error(capsys, FORMULA)

    sampled = posts.permutation[:SAMPLE_SIZE]
    party[sampled[posts.labels[sampled] > 0][:4]] = "Green"
    posts.set_column("party", party)
    message = get_error(capsys, "likes ~ negative * party")
    assert "negative:party[T.Green] is always 0 in the labelled rows" in message

    party[sampled[posts.labels[sampled] == 0][0]] = "Green"
    posts.set_column("party", party)
    message = get_error(capsys, "likes ~ negative * party")
    assert "One labelled image alone determines negative:party[T.Green]" in message


def test_too_few_or_biased_labels_are_rejected(posts, capsys):
    posts.write_labels(posts.permutation[:25])
    assert "Label at least 5 more" in get_error(capsys, FORMULA)
    posts.write_labels(np.argsort(posts.columns["score"])[:100])
    assert "don't look like a random sample" in get_error(capsys, FORMULA)


def test_fixed_effects_of_the_clusters_have_no_interval(posts):
    rows = fit_formula(posts, "likes ~ negative + C(user)", "--cluster", "user")
    assert [row["term"] for row in rows if row["low"]] == ["negative"]
    assert "There is no interval for Intercept" in read_page(posts)


def test_skipped_images_widen_the_intervals_and_keep_the_estimates(posts):
    complete = fit_formula(posts, "shared ~ negative + party")
    with Path("labels.csv").open("a") as file:
        file.writelines(f"photos/{index}.jpg,?\n" for index in posts.permutation[-20:])
    actual = fit_formula(posts, "shared ~ negative + party")
    assert_allclose(parse_column(actual, "estimate"), parse_column(complete, "estimate"))
    assert (parse_column(actual, "low") < parse_column(complete, "low")).all()
    assert "raters skipped 20" in read_page(posts)


def test_a_rating_is_the_variable_label(posts):
    ratings = (2 * posts.labels + np.random.default_rng(3).random(POST_COUNT)).round(2)
    labels = [(f"photos/{index}.jpg", ratings[index]) for index in posts.permutation[:SAMPLE_SIZE]]
    write_csv("labels.csv", [("image", "rating"), *labels])
    row = fit_formula(posts, "likes ~ label")[1]
    assert (
        float(row["low"]) < np.polyfit(ratings, posts.columns["likes"], 1)[0] < float(row["high"])
    )
    assert row["uncorrected"] == ""


def test_training_overlap_leaves_the_labeled_rows_alone(posts, monkeypatch):
    monkeypatch.setattr(
        "cois_lightning.analysis.model_provenance.find_scoring_model", lambda _: Path("moved")
    )
    rows = fit_formula(posts, "negative ~ likes", "--family", "linear")
    labeled = make_frame(posts, posts.labels).iloc[posts.permutation[:SAMPLE_SIZE]]
    expected = smf.ols("negative ~ likes", labeled).fit().params
    assert_allclose(parse_column(rows, "estimate"), expected, rtol=1e-6)
    assert "from the labelled rows alone" in read_page(posts)


@pytest.fixture
def unsafe_output(posts):
    """The rows of a regression whose column and category have special characters."""
    posts.set_column("@a&b", np.where(posts.columns["party"] == "Red", f"z{UNSAFE_TEXT}", "Blue"))
    return fit_formula(posts, "likes ~ negative + `@a&b` + score")


def test_cell_text_stays_text(posts, unsafe_output):
    term = f"@a&b[T.z{UNSAFE_TEXT}]"
    page = ParsedPage(read_page(posts))
    assert unsafe_output[2]["term"] == f"'{term}"
    assert page.tables["coefficients"][3][0] == term
    assert not page.find_images()
    assert r"\input" not in posts.output.read_text("coefficients.tex")
    assert "own columns (score) are used as they are" in page.html


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_table_and_the_figure_compile_in_latex(unsafe_output):
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        r"\input{out/coefficients}\includegraphics{out/figures/regression-coefficients.pdf}"
        r"\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout
