# @package _global_
# The most accurate method that runs on a laptop, for any dataset.
defaults:
  - override /model: described
  - override /split: auto

model:
  name: best
calibrate: true
refit: true
