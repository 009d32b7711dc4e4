"""Reading the output files of the official SentiBank and DeepSentiBank programs."""

import numpy as np
import pytest

from cois_lightning.data.datasets.anp_lists import read_pairs
from cois_lightning.data.datasets.sentibank_outputs import (
    collect_concept_scores,
    read_deepsentibank,
    read_sentibank,
    stack_concept_scores,
)
from cois_lightning.errors import UserError
from tests.helpers.concept_outputs import write_deepsentibank_outputs, write_sentibank_outputs


def load_scores(reader, directory, image_names):
    """Return the scores that `reader` finds in `directory`, one row for each of `image_names`."""
    return stack_concept_scores(collect_concept_scores(reader, directory), directory, image_names)


@pytest.mark.parametrize("reader", [read_sentibank, read_deepsentibank])
def test_outputs_are_matched_to_images_by_stem_directory_or_list(tmp_path, reader):
    scores = {"a/1.jpg": [1, 2], "b/1.png": [4, 3], "v1.jpg": [5, 6], "v1.2.jpg": [8, 7]}
    write_sentibank_outputs(tmp_path, scores | {"unused.jpg": [0, 0]})
    write_deepsentibank_outputs(tmp_path, {name: scores[name] for name in ("b/1.png", "a/1.jpg")})
    for stem in ("v1", "v1.2"):
        image_scores = {stem: scores[f"{stem}.jpg"]}
        write_deepsentibank_outputs(tmp_path, image_scores, stem, with_image_list=False)
    (tmp_path / "v1.txt").write_text("The text of the post")
    assert load_scores(reader, tmp_path, list(scores)).tolist() == list(scores.values())


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ({}, r"no \*-biconcept.mat files"),
        ({"a/1.jpg": [1], "b/1.jpg": [1]}, "no scores for 2.jpg"),
        ({"1.jpg": [1], "2.jpg": [1]}, "doesn't tell some images apart: a/1.jpg and b/1.jpg"),
        ({"a/1.jpg": [1], "b/1.jpg": [1], "2.jpg": [1, 2]}, "but not for 2.jpg"),
        ({"2.jpg": [np.nan]}, "not numbers"),
    ],
)
def test_invalid_sentibank_scores_are_rejected(tmp_path, scores, message):
    write_sentibank_outputs(tmp_path, scores)
    with pytest.raises(UserError, match=message):
        load_scores(read_sentibank, tmp_path, ["a/1.jpg", "b/1.jpg", "2.jpg"])


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("1-biconcept.mat", "truncated", "Can't read biconceptVector"),
        ("list.json", '{"images": [{"bi-con', "isn't DeepSentiBank's output"),
        ("list.txt", "1.jpg", "scores 2 images without naming them"),
        ("list.txt", "1.jpg\n1.jpg", "twice"),
        ("more.json", '{"images": [{"bi-concepts": {"pair_0001": 1}}]}', "other concepts"),
    ],
)
def test_corrupt_output_files_are_rejected(tmp_path, file_name, content, message):
    write_deepsentibank_outputs(tmp_path, {"1.jpg": [1, 2], "2.jpg": [2, 1]})
    (tmp_path / file_name).write_text(content)
    reader = read_sentibank if file_name.endswith(".mat") else read_deepsentibank
    with pytest.raises(UserError, match=message):
        load_scores(reader, tmp_path, ["1.jpg", "2.jpg"])


@pytest.mark.parametrize(("name", "pair_count"), [("sentibank", 1200), ("deepsentibank", 2089)])
def test_real_pair_list_has_published_length(real_data, name, pair_count):
    assert len(read_pairs(name)) == pair_count
