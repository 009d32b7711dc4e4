# One directory of images per adjective-noun pair.
_name_: concepts
_target_: cois_lightning.data.datasets.anp_images.load_anp_images
root: null  # contains one subdirectory of images per adjective-noun pair
per_concept: null  # the maximum number of images per pair
