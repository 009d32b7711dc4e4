"""The directory of a sweep's job is named after its swept overrides."""

from pathlib import Path

from cois_lightning.launch.sweep import Sweep

SWEEP = Sweep(Path(), ["seed", "data.root"])


def test_job_name_contains_only_swept_overrides():
    assert SWEEP.make_job_name(["+experiment=demo", "seed=1"]) == "seed=1"


def test_sanitized_job_names_do_not_collide():
    assert SWEEP.make_job_name(["data.root=a/b"]) != SWEEP.make_job_name(["data.root=a:b"])


def test_job_name_is_single_path_component():
    assert Path(SWEEP.make_job_name(["data.root=../../x"])).parent == Path()
