# @package _global_
# Print the time spent in each of Lightning's hooks. The results don't change.
trainer:
  profiler: simple
