"""The browse screen explains an image with the model that scored it."""

import io
import json
from base64 import b64decode

import pytest
from PIL import Image

import cois_lightning
from cois_lightning.cli import main
from cois_lightning.errors import UserError
from cois_lightning.review.explainer import Explainer
from cois_lightning.review.model_loader import ModelLoader
from tests.helpers.images import make_photo
from tests.helpers.review import create_client
from tests.helpers.videos import write_indexed_video


@pytest.mark.parametrize("trust", [False, True])
def test_sidecar_metadata_cannot_grant_trust(tmp_path, monkeypatch, trust):
    def raise_arguments(**arguments):
        raise UserError(json.dumps(arguments))

    monkeypatch.setattr(cois_lightning, "load", raise_arguments, raising=False)
    image_path = tmp_path / "a.png"
    make_photo(0).save(image_path)
    explainer = Explainer(ModelLoader({"load": {"run": "untrusted", "trust": True}}, None, trust))
    with pytest.raises(UserError) as exception_info:
        explainer.explain(image_path, None)
    assert json.loads(str(exception_info.value)) == {"run": "untrusted", "trust": trust}


def test_explanations_use_model_recorded_by_predict(small_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_photo(0).save("a.png")
    write_indexed_video(tmp_path / "b.mp4", 20)
    model_option = ["--model", str(small_run.directory)]
    assert main(["predict", "a.png", "b.mp4", *model_option, "--out", "scored.csv"]) == 0
    monkeypatch.chdir(small_run.directory)  # the image paths must resolve from anywhere
    client = create_client(tmp_path / "scored.csv")

    image_explanation = client.get("rows/0/images/0/explanation").json()
    assert image_explanation["same_model"]
    assert image_explanation["time"] is None
    jpeg_content = b64decode(image_explanation["visualization"].partition(",")[2])
    assert Image.open(io.BytesIO(jpeg_content)).size == (968, 360)

    video_explanation = client.get("rows/1/images/0/explanation").json()
    assert video_explanation["time"] == 1

    assert client.get("about").json()["outputs"] == ["p_negative", "p_positive"]
    class_explanation = client.get("rows/0/images/0/explanation?output=p_negative").json()
    assert class_explanation["visualization"] != image_explanation["visualization"]
    assert "p_none" in client.get("rows/0/images/0/explanation?output=p_none").json()["error"]


def test_explanation_is_cached_until_file_changes(multitask_model, encoder_calls, tmp_path):
    image_path = tmp_path / "a.png"
    make_photo(0, 64, 48).save(image_path)
    explainer = Explainer(ModelLoader({}, str(multitask_model), trust=False))
    first_explanation = explainer.explain(image_path, None)
    encoder_calls.clear()
    assert explainer.explain(image_path, None) == first_explanation
    assert not encoder_calls

    make_photo(1, 80, 48).save(image_path)
    assert explainer.explain(image_path, None) != first_explanation
