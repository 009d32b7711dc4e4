# The KL divergence from the raters' votes, for label-distribution learning.
_target_: cois_lightning.tasks.losses.KLDivergence
