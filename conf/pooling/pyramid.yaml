# All three grids, as in the paper. The default.
_target_: cois_lightning.models.pooling.PyramidPooling
grids: [3, 2, 1]
