"""A cluster run is rejected if its environment is incomplete."""

from tests.helpers.ports import find_free_port


def test_multi_node_run_requires_node_rank(train_expecting_error, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", find_free_port())
    assert "NODE_RANK from 0 to 1" in train_expecting_error("trainer.num_nodes=2")


def test_slurm_launcher_requires_srun(train_expecting_error, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "srun" in train_expecting_error("-m", "hydra/launcher=slurm")
