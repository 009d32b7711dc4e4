# @package _global_
# SentiBank's concept scores, classified by logistic regression.
defaults:
  - probe
  - override /encoder: sentibank
  - override /fusion: plain
  - _self_

model:
  name: sentibank
