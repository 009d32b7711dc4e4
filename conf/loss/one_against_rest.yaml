# One-vs-rest: a binary cross-entropy for each class.
_target_: cois_lightning.tasks.losses.OneVsRestLoss
