# @package _global_
# `best` as a cascade: a confident low-resolution pass skips the full-resolution one.
defaults: [best, _self_]

model:
  name: fast
  network:
    _target_: cois_lightning.models.cascade.CascadeModel
    size: 144  # the input size of the low-resolution pass, in pixels
    margin: 0.75  # the log-odds from which the low-resolution prediction is accepted
