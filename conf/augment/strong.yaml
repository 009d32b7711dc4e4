# Random flip, scale, translation, rotation, brightness and contrast.
defaults: [none, _self_]
transforms:
  - _target_: albumentations.HorizontalFlip
    p: 0.5
  - _target_: albumentations.Affine
    scale: [0.9, 1.3]
    translate_percent: [-0.1, 0.1]
    rotate: [-5, 5]
    p: 0.8
  # Mild, because color affects sentiment.
  - _target_: albumentations.RandomBrightnessContrast
    brightness_limit: 0.1
    contrast_limit: 0.1
    p: 0.5
