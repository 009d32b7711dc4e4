"""What a report says that it found, and the figures that accompany it."""

import re

from scipy.stats import binomtest

from tests.helpers.reports import compute_accuracy, get_correct_mask, make_predictions

STRONG = make_predictions(3, image_count=120)
ALSO_STRONG = make_predictions(2.6, seed=1, image_count=120)
WEAK = make_predictions(0.5, seed=2, image_count=120)


def compute_mcnemar_p_value(first, second):
    """Return the p-value of McNemar's exact test."""
    is_discordant = get_correct_mask(first) != get_correct_mask(second)
    return binomtest(
        int(get_correct_mask(first)[is_discordant].sum()), int(is_discordant.sum())
    ).pvalue


def find_bold_scores(builder):
    """Return the numbers that the page sets in bold."""
    return re.findall(r"<b>([\d.]+)</b>", builder.page.html)


def format_accuracy(predictions):
    """Return the accuracy as a report prints it."""
    return f"{100 * compute_accuracy(predictions):.1f}"


def test_method_is_best_if_it_wins_every_paired_test(builder):
    assert compute_mcnemar_p_value(STRONG, WEAK) < 0.05
    builder.add_run("a", WEAK, model="weak")
    builder.add_run("b", STRONG, model="strong")
    builder.add_run("c", make_predictions(9, image_count=120), model="leaky", random_weights=True)
    builder.write_report()
    accuracy = format_accuracy(STRONG)
    assert f"“strong” is best, with a test accuracy of {accuracy}%" in builder.page.findings
    assert find_bold_scores(builder) == [accuracy]
    assert builder.output.read_text("table.tex").count(rf"\textbf{{{accuracy}") == 1
    assert builder.output.read_text("table.md").count(f"**{accuracy}") == 1


def test_no_method_is_best_if_runner_up_is_within_noise(builder):
    assert compute_mcnemar_p_value(STRONG, ALSO_STRONG) > 0.05
    builder.add_run("a", WEAK, model="weak")
    builder.add_run("b", STRONG, model="strong")
    builder.add_run("c", ALSO_STRONG, model="close")
    builder.write_report()
    assert "no method is clearly best" in builder.page.findings
    assert "It outperforms “weak”" in builder.page.findings
    assert find_bold_scores(builder) == [format_accuracy(STRONG), format_accuracy(ALSO_STRONG)]


def test_methods_with_other_test_images_are_not_ranked(builder):
    builder.add_run("a", STRONG, model="strong")
    builder.add_run("b", make_predictions(0, first_index=50, image_count=120), model="shifted")
    builder.write_report()
    assert "no method is clearly best" in builder.page.findings
    assert "No paired test with “shifted” is possible." in builder.page.findings
    assert not find_bold_scores(builder)


def test_single_method_is_compared_with_majority_class(builder):
    builder.add_run("a", make_predictions(0, image_count=120), model="transfer")
    builder.write_report()
    assert "not clearly above the 50.0% of always predicting" in builder.page.findings
    assert not find_bold_scores(builder)
    assert builder.page.tables["scores"][1][0] == "transfer with Tiny"


def test_every_plot_of_page_has_files_with_same_drawing(builder):
    builder.add_run("a", make_predictions(3), {"recipe.lr": 1})
    builder.add_run("b", make_predictions(0.5), {"recipe.lr": 2})
    builder.write_report()
    assert (
        "0 of 1 other settings scored clearly higher and 1 clearly lower" in builder.page.findings
    )
    directory = builder.output.directory
    links = {attributes["href"] for tag, attributes in builder.page.tags if tag == "a"}
    names = {path.relative_to(directory).as_posix() for path in directory.glob("figures/*")}
    assert len(names) == 2 * len(["paired", "ablation", "roc", "calibration", "confusion"])
    assert {link for link in links if not link.startswith("#")} == names
    assert builder.output.read_text("figures/report-demo-roc.svg") in builder.page.html


def test_empty_plot_is_replaced_by_its_cause_and_has_no_file(builder):
    predictions = make_predictions(1, image_count=4)
    builder.add_run("a", predictions, model="small")
    builder.write_report()
    assert "No curve for small: no confidence bin has 5 images." in builder.page.html
    assert not list(builder.output.directory.glob("figures/*calibration*"))
