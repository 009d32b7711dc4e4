# One maximum for each box.
_target_: cois_lightning.models.pooling.PyramidPooling
grids: [1]
