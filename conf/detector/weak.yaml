# Weakly supervised: the windows with the highest class scores. It needs no boxes.
name: weak
network:
  _target_: cois_lightning.models.detectors.weakly_supervised.WeaklySupervisedDetector
  trunk: ${encoder}
