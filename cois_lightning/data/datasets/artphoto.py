"""ArtPhoto: the art photographs of Machajdik and Hanbury, in eight emotions."""

from cois_lightning.data.datasets import download
from cois_lightning.data.datasets.common import MIKELS_EMOTIONS, build_public_dataset
from cois_lightning.data.image_dataset import ImageDataset
from cois_lightning.errors import UserError

_EMOTIONS_BY_TAG = {emotion: emotion for emotion in MIKELS_EMOTIONS} | {"sad": "sadness"}


def load_artphoto(root: str | None = None, polarity: bool = False) -> ImageDataset:
    """Load ArtPhoto, labeled by the photographer's tag with which each file name begins.

    Args:
        root: A local copy, by default the public mirror.
        polarity: Map the eight emotions to negative and positive.

    Returns:
        The dataset.

    Raises:
        UserError: If the download fails, or a file name does not begin with an emotion.
    """
    directory = download.ARTPHOTO.fetch_directory(root)
    emotions = {}
    for path in sorted(directory.glob("[!.]*.jpg")):
        tag = path.name.partition("_")[0]
        if tag not in _EMOTIONS_BY_TAG:
            raise UserError(f"{path} isn't named after its emotion, as awe_0001.jpg is.")
        emotions[path] = _EMOTIONS_BY_TAG[tag]
    return build_public_dataset(directory, emotions, polarity=polarity)
