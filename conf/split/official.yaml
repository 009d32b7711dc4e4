# The dataset's published folds.
_target_: cois_lightning.data.splits.Split
method: official
seed: 0  # chooses the validation images
val: 0.1  # the fraction of the training images that is held out for validation
file: null
