# @package _global_
# One training batch and one validation batch. Reports exclude the run.
trainer:
  fast_dev_run: true
