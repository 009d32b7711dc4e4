# The sum of nine maxima, on a 3 by 3 grid.
_target_: cois_lightning.models.pooling.PyramidPooling
grids: [3]
