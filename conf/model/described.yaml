# @package _global_
# Logistic regression on SigLIP2, initialized from text prompts, with a kernel on large datasets.
defaults:
  - probe
  - override /encoder: siglip2_base
  - override /head: kernel
  - _self_

model:
  name: described
