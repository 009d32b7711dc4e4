# @package _global_
# Both stages of COIS on generated scenes. It downloads nothing.
defaults:
  - override /data: demo
  - override /recipe: scratch
