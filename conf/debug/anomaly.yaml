# @package _global_
# Stop at the operation that makes a gradient NaN. The results don't change.
trainer:
  detect_anomaly: true
