# Keep a complete Lightning checkpoint of the best epoch, under logs/.
checkpoint:
  _target_: pytorch_lightning.callbacks.ModelCheckpoint
  monitor: val/loss
  mode: min
  save_top_k: 1
