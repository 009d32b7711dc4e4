"""Training from Python with `cois_lightning.train`."""

import polars as pl

from cois_lightning import train
from cois_lightning.data.datasets.demo import generate_demo
from tests.helpers.training import SMALL_DEMO_OVERRIDES


def test_train_fits_a_data_frame_and_returns_a_predictor(tmp_path):
    dataset = generate_demo(40)
    labels = [dataset.targets.format_label(index) for index in range(40)]
    frame = pl.DataFrame({"file": dataset.images, "mood": labels})
    overrides = [
        override for override in SMALL_DEMO_OVERRIDES if not override.startswith(("+", "data."))
    ]

    predictor = train(
        frame,
        *overrides,
        "model=probe",
        root=dataset.root,
        out=tmp_path / "a, b",
        experiment="demo",
    )

    assert predictor.classes == ["negative", "positive"]
    assert len(predictor.saved_model.load_training_hashes()) == 32
