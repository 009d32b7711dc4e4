# @package _global_
# AlexNet, fine-tuned from the layer in recipe.train_from.
defaults:
  - transfer@model
  - override /encoder: alexnet
  - _self_

model:
  name: alexnet
