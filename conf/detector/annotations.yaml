# The dataset's own boxes: an upper bound for a detector. The model can't score new images.
name: annotations
boxes: null  # your annotations: VOC XML, COCO JSON or YOLO
network:
  _target_: cois_lightning.models.detectors.annotated_boxes.AnnotatedBoxes
  trunk: ${encoder}
