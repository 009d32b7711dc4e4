# A whole-image classifier on any encoder, without regions.
name: transfer
task: cois_lightning.tasks.classifier.TransferTask
network:
  _target_: cois_lightning.models.sentiment.SentimentModel
  encoder: ${encoder}
  fusion: ${fusion}
  head: ${head}
