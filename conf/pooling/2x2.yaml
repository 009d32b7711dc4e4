# The sum of four maxima, on a 2 by 2 grid.
_target_: cois_lightning.models.pooling.PyramidPooling
grids: [2]
