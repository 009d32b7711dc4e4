# @package _global_
defaults:
  - probe
  - override /encoder: vgg16
  - _self_

model:
  name: vgg16_fc7
encoder:
  output: fc7
