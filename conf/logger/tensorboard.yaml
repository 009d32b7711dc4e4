# A TensorBoard log of each stage and fold, under logs/, and no W&B log.
defaults: [none, _self_]
extra:
  tensorboard:
    _target_: pytorch_lightning.loggers.TensorBoardLogger
    name: tensorboard
    default_hp_metric: false
