# The demo's small network, with no pretrained weights.
_target_: cois_lightning.models.encoders.tiny.Tiny
size: 96
channels: 64
train_from: ${recipe.train_from}
