# The paper's Faster R-CNN, trained on this dataset. The default.
name: faster_rcnn
init: null  # a run whose detector provides the initial weights
boxes: null  # your annotations: VOC XML, COCO JSON or YOLO
seed: 0
network:
  _target_: cois_lightning.models.detectors.faster_rcnn.FasterRCNN
  trunk: ${encoder}  # a separate copy, trained from recipe.detector.train_from
  hidden: ${recipe.detector.hidden}
  grid: ${recipe.detector.grid}
  sampled_boxes: ${recipe.detector.sampled_boxes}
# Without annotations, this model pseudo-labels the boxes.
labeller:
  _target_: cois_lightning.models.detectors.coco.Detr
  weights: facebook/detr-resnet-50
  size: ${recipe.detector.label_size}
label_score: 0.7  # the minimum score of a pseudo-labeled box in training; in evaluation it is 0.9
