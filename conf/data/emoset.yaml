# EmoSet: eight emotions, from your copy.
_name_: emoset
_target_: cois_lightning.data.datasets.emoset.load_emoset
root: null  # by default emoset in COIS_DATA
polarity: false  # map the eight emotions to negative and positive
