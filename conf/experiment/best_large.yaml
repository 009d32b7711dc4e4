# @package _global_
# `best` with the large encoder, at about four times the compute.
defaults:
  - best
  - override /encoder: siglip2_large

model:
  name: best_large
