# @package _global_
# Label-distribution learning: a linear head on frozen SigLIP2 predicts the raters' votes.
defaults:
  - override /encoder: siglip2_base
  - override /loss: kl
  - override /recipe: modern
  - override /model: transfer

model:
  name: label_distribution
recipe:
  epochs: 20
  early_stopping: true  # keep the epoch with the lowest validation loss
