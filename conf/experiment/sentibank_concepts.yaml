# @package _global_
# Train SentiBank's detectors, for encoder.concepts.
defaults:
  - override /data: concepts
  - override /model: transfer
  - override /encoder: lowlevel
  - override /loss: one_against_rest
  - override /recipe: quick
  - override /logger: none  # W&B's tables would have a cell for every pair of classes

model:
  name: sentibank_concepts
recipe:
  name: concepts
  epochs: 20
  batch_size: 256
  optimizer: adamw
  head_lr: 0.001
  weight_decay: 0.1
  dropout: 0.0
# Each test image is scored for every concept, so few are held out.
split:
  test: 0.02
  val: 0.02
