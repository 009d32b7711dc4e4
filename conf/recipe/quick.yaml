# For a laptop: pretrained layers are frozen, and run once.
name: quick
train_from: none
epochs: 20
batch_size: 32
optimizer: sgd
lr: 0.001
head_lr: 0.002
weight_decay: 0.0005
schedule: cosine
dropout: 0.5
early_stopping: false  # the last epoch beats one selected on a hundred validation images

detector:
  train_from: none
  epochs: 12
  batch_size: 8
  optimizer: adamw
  lr: 0.00002
  head_lr: 0.001
  weight_decay: 0.05
  schedule: cosine
  hidden: 256
  grid: 7
  sampled_boxes: 64
  label_size: 512
