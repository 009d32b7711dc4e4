# @package _global_
# Pre-train the detector on PASCAL VOC 2007, for detector.init.
defaults:
  - override /data: voc2007
  - override /split: official
  - override /detector/classes: ungrouped
  - override /augment: flip
  - override /model: detector
