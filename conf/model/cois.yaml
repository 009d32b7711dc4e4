# COIS: five object regions and a global feature. The default.
name: cois
task: cois_lightning.tasks.classifier.CoisTask
network:
  _target_: cois_lightning.models.sentiment.SentimentModel
  encoder: ${encoder}
  regions: ${regions}
  fusion: ${fusion}
  head: ${head}
