# Normalize and concatenate the features. The default.
_target_: cois_lightning.models.fusion.Concatenation
_partial_: true
normalize: true  # false is the paper's unnormalized form
scale: 16.0
region_weight: 0.5
