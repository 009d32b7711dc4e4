# PerceptSent: 5,000 images with five votes on five levels, and object boxes.
_name_: perceptsent
_target_: cois_lightning.data.datasets.perceptsent.load_perceptsent
root: null  # by default in COIS_DATA
agree: 3  # the minimum number of the five raters who agree on an image; 1 keeps every image
polarity: false  # merge the levels into negative and positive
sample: null  # use a fixed sample of this many images
