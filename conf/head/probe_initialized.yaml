# `linear`, starting from a logistic regression on the features before fine-tuning.
defaults: [linear, _self_]
_target_: cois_lightning.models.heads.probe_initialized.ProbeInitializedHead
