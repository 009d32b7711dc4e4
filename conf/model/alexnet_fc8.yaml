# @package _global_
# Xu et al.: logistic regression on a frozen AlexNet's fc8.
defaults:
  - probe
  - override /encoder: alexnet
  - _self_

model:
  name: alexnet_fc8
encoder:
  output: fc8
