# The detector's regions.count highest-scoring boxes. The default.
_target_: cois_lightning.models.regions.DetectedRegions
detector: ${detector.network}
pooling: ${pooling}
count: 5
min_score: 0.05
