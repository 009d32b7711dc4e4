# A random resized crop and a horizontal flip, applied to whole batches on the training device.
defaults: [none, _self_]
min_crop_area: 0.6  # the smallest fraction of the image that a crop keeps
flip: true
