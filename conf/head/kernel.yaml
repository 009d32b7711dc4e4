# `described`, with an RBF kernel correction if there are enough labels to benefit.
defaults: [described, _self_]
_target_: cois_lightning.models.heads.kernel_ridge.KernelRidgeHead
centres: 3000  # the maximum number of kernel centers; 0 disables the kernel
