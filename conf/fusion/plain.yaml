# Concatenate the features without normalization.
defaults: [concatenation, _self_]
normalize: false
