# @package _global_
# Color, scene and texture features, classified by logistic regression.
defaults:
  - probe
  - override /encoder: lowlevel
  - _self_

model:
  name: lowlevel
