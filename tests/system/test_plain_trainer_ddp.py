"""A user's Trainer with Lightning's own DDP scores each image once."""

import pytest
from pytorch_lightning import Trainer

from cois_lightning import ImageDataModule, TransferTask


def test_two_ranks_log_the_metrics_of_one_process(tmp_path):
    # The validation images make one batch, which both ranks receive.
    datamodule = ImageDataModule("demo", images=40, batch_size=4, num_workers=0)
    task = TransferTask("tiny", datamodule.classes, overrides=["encoder.size=32"], seed=0)
    flags = {"accelerator": "cpu", "default_root_dir": tmp_path, "enable_progress_bar": False}
    trainer = Trainer(
        strategy="ddp_fork", devices=2, max_epochs=1, limit_train_batches=2, logger=False, **flags
    )
    trainer.fit(task, datamodule)
    actual = {name: float(value) for name, value in trainer.callback_metrics.items()}
    (expected,) = Trainer(logger=False, **flags).validate(task, datamodule)
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert len(task.training_record.hashes) == 32
