# Boxes from torchvision's COCO Faster R-CNN, without training.
name: coco_faster_rcnn
network:
  _target_: cois_lightning.models.detectors.pretrained.PretrainedDetector
  trunk: ${encoder}
  grouping: ${detector.classes}
  proposer:
    _target_: cois_lightning.models.detectors.coco.CocoFasterRCNN
    weights: https://download.pytorch.org/models/fasterrcnn_resnet50_fpn_coco-258fb6c6.pth
    size: ${recipe.detector.label_size}
