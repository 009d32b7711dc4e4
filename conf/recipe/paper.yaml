# The COIS paper's recipe, for a GPU. The default.
defaults:
  - override /augment@_global_.augment: paper

name: paper
train_from: all  # the first trainable layer: all, conv1 to conv5, fc6, fc7 or none
epochs: 100
batch_size: 32
optimizer: sgd  # with momentum 0.9
lr: 0.001
head_lr: 0.001
weight_decay: 0.0005
schedule: constant
dropout: 0.5
early_stopping: true  # keep the epoch with the lowest validation loss
patience: null  # stop when that loss has not decreased for this many epochs

# The paper gives no settings for this stage. These follow Ren et al.
detector:
  train_from: conv3
  epochs: 14
  batch_size: 4
  optimizer: sgd
  lr: 0.001
  head_lr: 0.004
  weight_decay: 0.0005
  schedule: cosine
  hidden: null  # the box head is the trunk's own fc6 and fc7
  grid: 7
  sampled_boxes: 128
  label_size: 800
