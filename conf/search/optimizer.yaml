# @package _global_
# Optuna searches both learning rates and the weight decay, in 20 trials. Needs the extra `search`.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    sampler:
      n_startup_trials: 8  # random trials, after which TPE proposes from the results
    params:
      recipe.lr: tag(log, interval(1e-6, 1e-2))
      recipe.head_lr: tag(log, interval(1e-4, 1e-1))
      recipe.weight_decay: tag(log, interval(1e-5, 1e-1))
