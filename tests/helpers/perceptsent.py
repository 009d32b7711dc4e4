"""Generate a small dataset in the on-disk format of PerceptSent."""

import json

from tests.helpers.dataset_files import write_file
from tests.helpers.images import make_photo

SENTIMENTS = ("Negative", "SlightlyNegative", "Neutral", "SlightlyPositive", "Positive")
BOXES_DIRECTORY = "PerceptSent/data/object_detection"
# The boxes of every image but the first, which has no annotation file. Images are 64 by 48 pixels.
BOXES = {"bicicle": (40, 30, 56, 42), "sky": (0, 0, 64, 24)}


def write_perceptsent(directory, votes_by_image):
    """Write the images, votes and boxes. An image's votes are five indices into `SENTIMENTS`."""
    (directory / "images").mkdir(parents=True)
    objects = "".join(
        f"<object><name>{name}</name><difficult>0</difficult><bndbox><xmin>{x1}</xmin>"
        f"<ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for name, (x1, y1, x2, y2) in BOXES.items()
    )
    size = "<size><width>64</width><height>48</height></size>"
    for index, image_id in enumerate(votes_by_image):
        make_photo(index, 64, 48).save(directory / "images" / f"{image_id}.jpg")
        if index:
            xml = f'<annotation verified="yes">{size}{objects}</annotation>'
            write_file(directory / BOXES_DIRECTORY / f"{image_id}.xml", xml)
    tasks = [
        {
            "worker_id": f"rater{rater_index}",
            "images": [
                {"id": image_id, "sentiment": SENTIMENTS[votes[rater_index]]}
                for image_id, votes in votes_by_image.items()
            ],
        }
        for rater_index in range(5)
    ]
    write_file(directory / "Dataset" / "dataset.json", json.dumps({"tasks": tasks}))
