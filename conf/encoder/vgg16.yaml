# VGG-16, trained on ImageNet. The default.
_target_: cois_lightning.models.encoders.vgg_alexnet.Vgg16
weights: timm/vgg16.tv_in1k  # torchvision's ImageNet weights; or a file
size: 224
output: fc7
train_from: ${recipe.train_from}
