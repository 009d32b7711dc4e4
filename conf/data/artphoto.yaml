# ArtPhoto: 806 art photographs in eight emotions. For scientific use only.
_name_: artphoto
_target_: cois_lightning.data.datasets.artphoto.load_artphoto
root: null  # by default in COIS_DATA
polarity: false  # map the eight emotions to negative and positive
