# Your images, in one subdirectory per class.
_name_: folder
_target_: cois_lightning.data.datasets.image_folder.load_image_folder
root: null  # contains one subdirectory per class, directly or below train, val and test
kind: auto  # or classes, or levels
classes: null  # levels in order, such as [low,mid,high]
polarity: false  # map emotions to negative and positive
