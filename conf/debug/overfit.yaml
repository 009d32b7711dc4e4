# @package _global_
# Train the classifier on one batch, whose loss should fall towards 0. Reports exclude the run.
trainer:
  overfit_batches: 1
