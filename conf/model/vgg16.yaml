# @package _global_
# VGG-16, fine-tuned from the layer in recipe.train_from.
defaults:
  - transfer@model
  - override /encoder: vgg16
  - _self_

model:
  name: vgg16
