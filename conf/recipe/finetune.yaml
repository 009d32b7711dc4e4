# LoRA on every transformer block, for a GPU.
defaults:
  - modern
  - override /augment@_global_.augment: crop_flip
  - _self_

name: finetune
train_from: all
lora_rank: 16  # null trains the blocks' own weights, which needs about a tenth of this lr
layer_decay: 0.85  # each block's learning rate, relative to the block after it
epochs: 6
lr: 0.0005
head_lr: 0.0002
dropout: 0.0
early_stopping: true
