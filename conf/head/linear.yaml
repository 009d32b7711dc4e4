# Dropout and a linear layer, trained by gradient descent. The default.
_target_: cois_lightning.models.heads.LinearHead
_partial_: true
dropout: ${recipe.dropout}
