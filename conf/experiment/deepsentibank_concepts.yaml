# @package _global_
# Train DeepSentiBank's network, for encoder.concepts.
defaults:
  - override /data: concepts
  - override /model: transfer
  - override /encoder: caffenet
  - override /fusion: plain
  - override /recipe: paper
  - override /augment: flip
  - override /logger: none  # W&B's tables would have a cell for every pair of classes

model:
  name: deepsentibank_concepts
recipe:
  name: concepts
  epochs: 60
  batch_size: 256
  lr: 0.01
  head_lr: 0.01
  schedule: cosine
trainer:
  gradient_clip_val: 2.0  # without batch norm, this learning rate can diverge
# Each test image is scored for every concept, so few are held out.
split:
  test: 0.02
  val: 0.02
