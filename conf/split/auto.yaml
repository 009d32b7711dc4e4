# The split that came with your data, or else five folds.
_target_: cois_lightning.data.splits.Split
method: auto
seed: 0
folds: 5
val: 0.1  # of the training part
file: null
