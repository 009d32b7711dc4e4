"""The detector stage: pre-training, warm starts, and the sources of its boxes."""

import json
import shutil

import pytest
import torch
from PIL import Image

from cois_lightning.data.datasets.demo import generate_demo
from cois_lightning.runs.saved_model import SavedModel
from tests.helpers.initialization import tile_large_random_weights
from tests.helpers.training import SMALL_DEMO_OVERRIDES, train_run

# The small demo's settings, without its experiment and its dataset.
TINY_MODEL_OVERRIDES = ("encoder=tiny", "recipe=scratch", *SMALL_DEMO_OVERRIDES[2:])


@pytest.fixture
def unannotated_overrides(tmp_path):
    """The overrides that train on the demo's images in borth603's layout, which has no boxes."""
    dataset = generate_demo(40)
    root = tmp_path / "dataset"
    shutil.copytree(dataset.root, root / "partition1")
    classes = dataset.targets.classes
    rows = [f"{image}\t{classes[index % 2]}" for index, image in enumerate(dataset.images)]
    (root / "groundTruthLabel.txt").write_text("\n".join(["Image\tSentiment", *rows]))
    return ("data=borth603", f"data.root={root}", *TINY_MODEL_OVERRIDES)


def format_voc_object(annotation):
    """Return a COCO annotation as a VOC `object` element."""
    x, y, width, height = annotation["bbox"]
    return (
        f"<object><name>{annotation['category_id']}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{x + width}</xmax><ymax>{y + height}</ymax></bndbox></object>"
    )


def write_voc_devkit(directory, dataset):
    """Write a demo dataset to `directory`/VOCdevkit, with five test images, and return that."""
    voc_directory = directory / "VOCdevkit/VOC2007"
    for name in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (voc_directory / name).mkdir(parents=True)
    annotations = json.loads(dataset.boxes.read_text())["annotations"]
    size = "<size><width>240</width><height>192</height></size>"
    for image in dataset.images:
        resized_image = Image.open(dataset.root / image).resize((300, 200))
        resized_image.save(voc_directory / "JPEGImages" / image)
        objects = "".join(
            format_voc_object(annotation)
            for annotation in annotations
            if annotation["image_id"] == image
        )
        annotation_path = (voc_directory / "Annotations" / image).with_suffix(".xml")
        annotation_path.write_text(f"<annotation>{size}{objects}</annotation>")
    stems = [image.removesuffix(".jpg") for image in dataset.images]
    (voc_directory / "ImageSets/Main/trainval.txt").write_text("\n".join(stems[:-5]))
    (voc_directory / "ImageSets/Main/test.txt").write_text("\n".join(stems[-5:]))
    return voc_directory.parent


def pretrain_detector(directory, dataset):
    """Run the experiment detector_voc2007 on a demo dataset, and return the run."""
    root = write_voc_devkit(directory, dataset)
    base = ["+experiment=detector_voc2007", *TINY_MODEL_OVERRIDES]
    return train_run(directory / "voc", f"data.root={root}", base=base)


def load_detection_heads(run):
    """Return the state dict of the detection heads in a run's model."""
    model = SavedModel(run.directory).build_model()
    detector = next(module for module in model.modules() if hasattr(module, "heads"))
    return detector.heads.state_dict()


def load_training_sha256s(run):
    """Return the set of digests of the images on which a run's model was trained."""
    return set(SavedModel(run.directory).load_training_hashes())


@pytest.mark.slow
def test_voc_run_initializes_fine_tuning(tmp_path, capsys):
    voc_run = pretrain_detector(tmp_path, generate_demo(30, seed=1))
    assert voc_run.metrics["test_images"] == 5
    assert 0 <= voc_run.metrics["detector"]["test"]["map"] <= 1
    assert "not pre-trained on boxes" in capsys.readouterr().err

    init_override = f"detector.init={voc_run.directory}"
    zero_learning_rates = ("recipe.detector.lr=0", "recipe.detector.head_lr=0")
    tuned_run = train_run(tmp_path / "tuned", init_override, *zero_learning_rates)
    torch.testing.assert_close(load_detection_heads(tuned_run), load_detection_heads(voc_run))
    assert load_training_sha256s(voc_run) < load_training_sha256s(tuned_run)

    resized_run = train_run(tmp_path / "resized", init_override, "recipe.detector.grid=2")
    initialization = resized_run.metrics["detector"]["start"]
    assert initialization.endswith("except for the box head, class outputs")


@pytest.mark.slow
def test_initial_detector_trained_on_near_duplicates_of_test_images_is_rejected(
    tmp_path, train_expecting_error
):
    voc_run = pretrain_detector(tmp_path, generate_demo(40))
    message = train_expecting_error(f"detector.init={voc_run.directory}")
    assert "was trained on this run's test images" in message


@pytest.mark.slow
def test_user_boxes_replace_dataset_boxes(tmp_path, capsys):
    annotation_directory = write_voc_devkit(tmp_path, generate_demo(40)) / "VOC2007/Annotations"
    (annotation_directory / "scene_00003.xml").unlink()
    overrides = (f"detector.boxes={annotation_directory}", "+detector.classes.face=[sun,storm]")
    run = train_run(tmp_path / "run", *overrides)
    assert "no annotations: scene_00003.jpg" in capsys.readouterr().err
    assert SavedModel(run.directory).build_model().regions.classes == ["face", "house", "tree"]


@pytest.mark.slow
def test_labeler_supplies_boxes_for_unannotated_dataset(tmp_path, unannotated_overrides):
    overrides = (
        "detector.labeller._target_=tests.helpers.models.FixedBoxDetector",
        "detector.labeller.weights=random",
        "recipe.detector.epochs=30",
        "recipe.detector.lr=0.001",
    )
    run = train_run(tmp_path / "run", *overrides, base=unannotated_overrides)
    assert run.metrics["detector"]["boxes"] == "model-labelled by FixedBoxDetector"
    assert run.metrics["detector"]["test"]["recall"] == 1
    top_classes = {row["class"] for row in run.read_table("regions.csv") if row["rank"] == "1"}
    assert top_classes == {"animal"}


def test_pretrained_detector_proposes_boxes_without_training(tmp_path):
    proposer_override = "detector.network.proposer._target_=tests.helpers.models.FixedBoxDetector"
    run = train_run(tmp_path, "detector=detr", proposer_override, "weights=random")
    regions = run.read_table("regions.csv")
    top_region = [regions[0][name] for name in ("rank", "class", "score", "x1", "y1", "x2", "y2")]
    assert top_region == ["1", "animal", "0.95", "60.0", "48.0", "180.0", "192.0"]
    assert regions[1]["rank"] == "2"
    assert {row["stage"] for row in run.read_table("history.csv")} == {"classifier"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "recipe", "trained_layer_count"),
    [("cois_twitter2", "paper", 8), ("cois_twitter1", "quick", 0)],
)
def test_paper_experiment_runs_on_vgg16_and_flags_random_weights(
    tmp_path, capsys, monkeypatch, experiment, recipe, trained_layer_count
):
    tile_large_random_weights(monkeypatch)
    overrides = (
        f"recipe={recipe}",
        "data=demo",
        "data.images=12",
        "split.val=0.3",
        "encoder.size=32",
        "weights=random",
        "logger=none",
        "recipe.epochs=1",
        "recipe.detector.epochs=1",
        "recipe.detector.batch_size=8",
        "recipe.detector.sampled_boxes=2",
    )
    run = train_run(tmp_path, *overrides, base=[f"+experiment={experiment}"])
    assert run.metrics["random_weights"]
    assert "Random weights" in capsys.readouterr().out
    assert len(run.metrics["trained_layers"]) == trained_layer_count
    shutil.rmtree(tmp_path)  # the run takes a gigabyte
