# Zero-pad by two pixels on each side, then crop randomly to the original size.
defaults: [none, _self_]
padding: 2
