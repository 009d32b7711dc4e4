"""Keep the images of one post on one side of every split."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from cois_lightning.data.duplicates.nearest_neighbors import find_connected_components


def join_post_groups(groups: Mapping[str, str], posts: Iterable[Sequence[str]]) -> dict[str, str]:
    """Extend the user's groups so that the images of each post share a group.

    Args:
        groups: The user's group of each image that has one.
        posts: The images of each post.

    Returns:
        The group of each image that has one. Groups that a post connects are merged.
    """
    linked_pairs = [(images[0], image) for images in posts for image in images[1:]]
    if not linked_pairs:
        return dict(groups)
    first_image_by_group: dict[str, str] = {}
    for image, group in groups.items():
        first_image = first_image_by_group.setdefault(group, image)
        linked_pairs.append((first_image, image))
    # The user's groups come first, so that they give their names to the joined ones.
    images = list(dict.fromkeys([*groups, *(image for pair in linked_pairs for image in pair)]))
    indices = {image: index for index, image in enumerate(images)}
    edges = np.array([(indices[first], indices[second]) for first, second in linked_pairs])
    component_ids = find_connected_components(edges, len(images)).tolist()
    names_by_component: dict[int, str] = {}
    joined_groups = {}
    for image, component_id in zip(images, component_ids, strict=True):
        default_name = groups.get(image, f"the post of {image}")
        joined_groups[image] = names_by_component.setdefault(component_id, default_name)
    return joined_groups
