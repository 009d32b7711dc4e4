# you1269 in six levels, by its number of positive votes.
_name_: you1269_graded
_target_: cois_lightning.data.datasets.twitter.load_you_graded
root: null  # by default in COIS_DATA
