# One split: 80% for training and 20% for testing. The default.
_target_: cois_lightning.data.splits.Split
method: holdout
seed: 0
test: 0.2
val: 0.1  # the fraction of the training images that is held out for validation
file: null  # a run's split.csv, to repeat its folds
