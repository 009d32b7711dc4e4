# You et al.'s 21,808 Flickr and Instagram images in eight emotions, or your own copy.
_name_: fi
_target_: cois_lightning.data.datasets.fi.load_fi
root: null  # your own copy, with one subdirectory per emotion
home: fi  # your own copy's directory in COIS_DATA; without either, the public copy is used
polarity: false  # map the eight emotions to negative and positive
sample: null  # use a fixed sample of this many images from the public copy
