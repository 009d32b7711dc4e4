# Borth et al.'s 603 Twitter images.
_name_: borth603
_target_: cois_lightning.data.datasets.twitter.load_borth
root: null  # by default in COIS_DATA
