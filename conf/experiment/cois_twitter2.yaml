# @package _global_
# The paper's recipe on You et al.'s 1,269 Twitter images.
defaults:
  - override /data: twitter2
  - override /model: cois
  - override /recipe: paper
