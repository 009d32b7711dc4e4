"""A run reuses cached features and detectors exactly when they are still valid."""

import shutil

import pytest

from cois_lightning.cache.store import FeatureStore
from cois_lightning.data.image_io import decode_views
from cois_lightning.tasks.detector import DetectorTask
from cois_lightning.training.plan import RunPlan
from tests.helpers.images import make_photo
from tests.helpers.training import SMALL_DEMO_OVERRIDES, train_run


@pytest.fixture(scope="module")
def populated_cache_root(tmp_path_factory):
    """A cache with the small demo's detector, and none that another module's tests trained."""
    directory = tmp_path_factory.mktemp("populated_cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COIS_CACHE", str(directory / "cache"))
        train_run(directory / "run")
    return directory / "cache"


@pytest.fixture
def warm_cache(populated_cache_root, monkeypatch):
    """Make runs use `populated_cache_root`."""
    monkeypatch.setenv("COIS_CACHE", str(populated_cache_root))


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    """The root of an empty cache, which runs use."""
    monkeypatch.setenv("COIS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def read_boxes(run):
    """Return the rows of regions.csv, without the classifier's contributions."""
    return [row | {"contribution": None} for row in run.read_table("regions.csv")]


def read_trained_stages(run):
    """Return the set of stages in history.csv."""
    return {row["stage"] for row in run.read_table("history.csv")}


def test_different_pooling_and_seed_reuse_detector(small_run, tmp_path, monkeypatch):
    monkeypatch.setattr(DetectorTask, "compute_loss", None)
    split_overrides = (f"split.file={small_run.directory}/split.csv", "split.seed=5")
    run = train_run(tmp_path, "pooling=[4,1]", "seed=1", *split_overrides)
    assert read_boxes(run) == read_boxes(small_run)
    assert run.read_text("split.csv") == small_run.read_text("split.csv")
    assert run.read_text("predictions.csv") != small_run.read_text("predictions.csv")


@pytest.mark.slow
@pytest.mark.parametrize(
    "override", ["split.seed=1", "detector.seed=1", "recipe.detector.head_lr=0.01", "augment=paper"]
)
def test_different_images_or_settings_retrain_detector(warm_cache, tmp_path, override):
    assert "detector" in read_trained_stages(train_run(tmp_path, override))


@pytest.mark.slow
def test_different_decoder_retrains_detector(warm_cache, tmp_path, monkeypatch):
    def decode_flipped_views(file, views):
        return [pixels.flip(2) for pixels in decode_views(file, views)]

    monkeypatch.setattr("cois_lightning.data.cached_dataset.decode_views", decode_flipped_views)
    assert "detector" in read_trained_stages(train_run(tmp_path))


@pytest.mark.slow
def test_different_pooling_runs_no_convolution_when_frozen(tmp_path, monkeypatch):
    overrides = (
        "recipe.train_from=none",
        "recipe.detector.train_from=none",
        "augment=none",
        "split=kfold",
        "split.folds=2",
    )
    train_run(tmp_path / "first", *overrides)
    monkeypatch.setattr("torch.nn.Conv2d.forward", None)
    for pooling in ("1x1", "2x2", "3x3"):
        run = train_run(tmp_path / pooling, *overrides, f"pooling={pooling}")
        assert run.metrics["fold_count"] == 2


@pytest.mark.slow
def test_image_edited_during_run_is_not_cached(
    cold_cache, tmp_path, monkeypatch, train_expecting_error
):
    root = tmp_path / "photos"
    for seed in range(20):
        class_directory = root / "ab"[seed % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        make_photo(seed, 64, 64).save(class_directory / f"{seed}.png")
    overrides = [override for override in SMALL_DEMO_OVERRIDES if "data.images" not in override]
    overrides += ["model=probe", "data=folder", f"data.root={root}"]
    expected = train_run(tmp_path / "uncached", "cache=false", base=overrides)

    image_path = root / "a/0.png"
    original_content = image_path.read_bytes()
    populate_cache = FeatureStore.populate_cache

    def edit_image_and_populate_cache(*args, **kwargs):
        make_photo(99).save(image_path)
        return populate_cache(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(FeatureStore, "populate_cache", edit_image_and_populate_cache)
        assert "0.png changed while it was in use" in train_expecting_error(base=overrides)
    image_path.write_bytes(original_content)
    assert train_run(tmp_path / "restored", base=overrides).metrics == expected.metrics


@pytest.mark.slow
def test_cache_cleared_during_run_is_reported(cold_cache, monkeypatch, train_expecting_error):
    make_folds = RunPlan.make_folds

    def clear_cache_and_make_folds(plan, duplicate_groups):
        shutil.rmtree(cold_cache / "features", ignore_errors=True)
        return make_folds(plan, duplicate_groups)

    monkeypatch.setattr(RunPlan, "make_folds", clear_cache_and_make_folds)
    assert "cleared or damaged while in use" in train_expecting_error("model=transfer")
