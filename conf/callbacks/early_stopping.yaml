# @package _global_
# Stop after three epochs without a lower validation loss, and keep the best epoch.
callbacks:
  early_stopping:
    _target_: pytorch_lightning.callbacks.EarlyStopping
    monitor: val/loss
    mode: min
    patience: 3
    min_delta: 0.0
recipe:
  early_stopping: true
