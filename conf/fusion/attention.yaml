# Attention weights over the global and region features.
_target_: cois_lightning.models.fusion.Attention
_partial_: true
hidden: 64
scale: 32.0
