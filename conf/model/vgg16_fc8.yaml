# @package _global_
# Logistic regression on a frozen VGG-16's fc8.
defaults:
  - probe
  - override /encoder: vgg16
  - _self_

model:
  name: vgg16_fc8
encoder:
  output: fc8
