# A color histogram, GIST, LBP and visual words.
_target_: cois_lightning.models.encoders.lowlevel.LowLevelEncoder
size: 224
words: 1000
