# @package _global_
# DeepSentiBank's concept scores, classified by logistic regression.
defaults:
  - probe
  - override /encoder: deepsentibank
  - override /fusion: plain
  - _self_

model:
  name: deepsentibank
