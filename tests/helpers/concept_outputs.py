"""Write concept scores in the formats of the official SentiBank and DeepSentiBank programs."""

import json

import numpy as np
from scipy.io import savemat


def write_sentibank_outputs(directory, scores_by_image):
    """Write one `*-biconcept.mat` file for each image."""
    for image_name, scores in scores_by_image.items():
        stem = image_name.rpartition(".")[0]
        path = directory / f"{stem}-biconcept.mat"
        path.parent.mkdir(parents=True, exist_ok=True)
        savemat(path, {"biconceptVector": np.array(scores)[:, None]})


def write_deepsentibank_outputs(directory, scores_by_image, stem="list", with_image_list=True):
    """Write `stem.json` with concepts by descending score, and `stem.txt` with Windows paths."""
    records = []
    for scores in scores_by_image.values():
        ranking = np.argsort(scores)[::-1]
        concepts = {f"pair_{index:04}": float(scores[index]) for index in ranking}
        records.append({"features": [0.0] * 8, "bi-concepts": concepts})
    directory.mkdir(exist_ok=True)
    (directory / f"{stem}.json").write_text(json.dumps({"number": len(records), "images": records}))
    if with_image_list:
        paths = ["C:\\photos\\" + name.replace("/", "\\") for name in scores_by_image]
        (directory / f"{stem}.txt").write_text("\n".join(paths) + "\n\n")
