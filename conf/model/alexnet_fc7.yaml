# @package _global_
# Xu et al.: logistic regression on a frozen AlexNet's fc7.
defaults:
  - probe
  - override /encoder: alexnet
  - _self_

model:
  name: alexnet_fc7
encoder:
  output: fc7
