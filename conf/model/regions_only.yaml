# Local regions-Net: COIS without the global feature.
name: regions_only
task: cois_lightning.tasks.classifier.CoisTask
network:
  _target_: cois_lightning.models.sentiment.SentimentModel
  regions: ${regions}
  fusion: ${fusion}
  head: ${head}
