"""Results quoted from papers, each measured under that paper's own protocol."""

from typing import NamedTuple

from cois_lightning.report.run_discovery import Run

# The subsets of You et al.'s dataset, by the minimum number of its five raters who agree.
_YOU_5 = "you 5"
_YOU_4 = "you 4"
_YOU_3 = "you 3"
_BORTH = "borth603"
_COIS_PAPER = "COIS paper"
_EMOSET_PAPER = "EmoSet paper, table 3"
_XU_PAPER = "Xu et al. 2014, table 2"


class PublishedResult(NamedTuple):
    """One method's scores in one publication.

    Attributes:
        method: The name of the method.
        source: The publication.
        metric: `accuracy` or `auc`.
        scores: The score on each dataset, as printed there. Accuracies are in percent.
    """

    method: str
    source: str
    metric: str
    scores: dict[str, str]

    def get_score(self, run: Run) -> str | None:
        """Look up the published score on the dataset of a run.

        Args:
            run: A finished run.

        Returns:
            The score as it was printed, or None if the publication has none for that dataset.
        """
        dataset_key = run.metrics["data"]
        if dataset_key in ("you1269", "you882"):
            dataset_key = f"you {run.settings.get('data.agree')}"
        return self.scores.get(dataset_key)


PUBLISHED_RESULTS = (
    PublishedResult("COIS", _COIS_PAPER, "accuracy", {_YOU_5: "75.81", _YOU_3: "78.90"}),
    PublishedResult("SentiBank", _COIS_PAPER, "accuracy", {_YOU_5: "66.63", _YOU_3: "65.93"}),
    PublishedResult("Low-level features", _XU_PAPER, "auc", {_BORTH: "0.508"}),
    PublishedResult("SentiBank", _XU_PAPER, "auc", {_BORTH: "0.514"}),
    PublishedResult("AlexNet fc7", _XU_PAPER, "auc", {_BORTH: "0.649"}),
    PublishedResult("AlexNet fc8", _XU_PAPER, "auc", {_BORTH: "0.615"}),
    PublishedResult(
        "AlexNet, fine-tuned", _EMOSET_PAPER, "accuracy", {_YOU_3: "75.20", _BORTH: "75.63"}
    ),
    PublishedResult(
        "VGG-16, fine-tuned", _EMOSET_PAPER, "accuracy", {_YOU_3: "78.35", _BORTH: "77.31"}
    ),
    PublishedResult(
        "ResNet-50, fine-tuned", _EMOSET_PAPER, "accuracy", {_YOU_3: "79.53", _BORTH: "78.15"}
    ),
    PublishedResult("WSCNet", _EMOSET_PAPER, "accuracy", {_YOU_3: "84.25", _BORTH: "81.35"}),
    PublishedResult("MDAN", _EMOSET_PAPER, "accuracy", {_YOU_3: "80.24", _BORTH: "83.05"}),
    PublishedResult(
        "ViT-L distilled from tweets",
        "Serra et al. 2023",
        "accuracy",
        {_YOU_5: "87.8", _YOU_4: "84.8", _YOU_3: "81.9"},
    ),
)
