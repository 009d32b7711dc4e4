# Random boxes: a control for whether box locations matter.
name: random
network:
  _target_: cois_lightning.models.detectors.random_boxes.RandomBoxes
  trunk: ${encoder}
  seed: ${detector.seed}
