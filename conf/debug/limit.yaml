# @package _global_
# Two training batches and one validation batch per epoch. Reports exclude the run.
trainer:
  limit_train_batches: 2
  limit_val_batches: 1
