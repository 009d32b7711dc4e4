# CaffeNet, DeepSentiBank's network.
# It is initialized randomly, unless +encoder.weights=FILE names weights converted from Caffe's.
_target_: cois_lightning.models.encoders.caffenet.CaffeNet
size: 256
crop: 227
hidden: 4096
train_from: ${recipe.train_from}
