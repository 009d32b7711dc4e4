# GAPED: 730 images rated for valence and arousal. For non-commercial research only.
_name_: gaped
_target_: cois_lightning.data.datasets.gaped.load_gaped
root: null  # by default in COIS_DATA
target: valence  # or arousal, or classes: valence thresholded at 40 and 65
