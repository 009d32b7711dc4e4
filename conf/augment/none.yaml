# No augmentation, so the outputs of frozen layers are cached.
_target_: cois_lightning.data.augment.Augmentation
padding: 0
transforms: []
