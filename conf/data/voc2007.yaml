# PASCAL VOC 2007, for the detector alone.
_name_: voc2007
_target_: cois_lightning.data.datasets.voc.load_voc2007
root: null  # a VOCdevkit directory; by default in COIS_DATA
