# Zero-shot classification from text prompts, without labels.
defaults: [described, _self_]
_target_: cois_lightning.models.heads.zero_shot.ZeroShotHead
