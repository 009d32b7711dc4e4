# Cross-entropy. The default.
_target_: cois_lightning.tasks.losses.CrossEntropy
votes: false  # true: the target is the fraction of raters who chose each class
