# @package _global_
# Logistic regression on any frozen encoder.
defaults:
  - transfer@model
  - override /head: logistic
  - _self_

model:
  name: probe
# Nothing is trained by gradient descent, regardless of the recipe.
recipe:
  name: solved
  train_from: none
augment:
  padding: 0
  transforms: []
