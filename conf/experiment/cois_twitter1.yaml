# @package _global_
# The paper's recipe on the 882 images on which all raters agree.
defaults:
  - override /data: twitter1
  - override /model: cois
  - override /recipe: paper
