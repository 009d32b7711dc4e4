# For a small network with no pretrained weights.
defaults:
  - override /augment@_global_.augment: flip
  - override /encoder@_global_.encoder: tiny

name: scratch
train_from: all
epochs: 15
batch_size: 32
optimizer: adamw
lr: 0.003
head_lr: 0.01
weight_decay: 0.01
schedule: cosine
dropout: 0.0
early_stopping: true

detector:
  train_from: all
  epochs: 20
  batch_size: 8
  optimizer: adamw
  lr: 0.003
  head_lr: 0.003
  weight_decay: 0.01
  schedule: cosine
  hidden: 64
  grid: 4
  sampled_boxes: 32
  label_size: 512
