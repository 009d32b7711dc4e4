# Flip half of the images horizontally.
defaults: [none, _self_]
transforms:
  - _target_: albumentations.HorizontalFlip
    p: 0.5
