# You et al.'s 1,269 Twitter images. The default.
_name_: you1269
_target_: cois_lightning.data.datasets.twitter.load_you
root: null  # by default in COIS_DATA
agree: 3  # the minimum number of the five raters who agree on an image
