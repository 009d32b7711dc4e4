# AdamW, for a transformer's features or top blocks.
defaults: [quick, _self_]
name: modern
epochs: 10
optimizer: adamw
lr: 0.00002
head_lr: 0.002
weight_decay: 0.05
dropout: 0.3
