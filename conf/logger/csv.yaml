# Lightning's CSV log of each stage and fold, under logs/, and no W&B log.
defaults: [none, _self_]
extra:
  csv:
    _target_: pytorch_lightning.loggers.CSVLogger
    name: csv
