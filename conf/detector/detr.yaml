# Boxes from pretrained DETR, without training.
name: detr
network:
  _target_: cois_lightning.models.detectors.pretrained.PretrainedDetector
  trunk: ${encoder}
  grouping: ${detector.classes}
  proposer:
    _target_: cois_lightning.models.detectors.coco.Detr
    weights: facebook/detr-resnet-50
    size: ${recipe.detector.label_size}
