# @package _global_
# Adjective-noun scores from SigLIP2, classified by logistic regression.
defaults:
  - probe
  - override /encoder: siglip2_base
  - override /fusion: plain
  - _self_

model:
  name: anp_bank
  pairs: sentibank  # its 1,200; deepsentibank's 2,089; or your own list, as a file
  network:
    encoder: ${model.wrapper}
  wrapper:
    _target_: cois_lightning.models.encoders.anp_bank.AnpBank
    image: ${encoder}
    pairs:
      _target_: cois_lightning.data.datasets.anp_lists.read_pairs
      pairs: ${model.pairs}
