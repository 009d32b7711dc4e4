# Five folds, which test every image once.
_target_: cois_lightning.data.splits.Split
method: kfold
seed: 0
folds: 5
val: 0.1  # the fraction of the training images that is held out for validation
file: null
