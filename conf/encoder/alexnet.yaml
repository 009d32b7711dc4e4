# torchvision's AlexNet.
_target_: cois_lightning.models.encoders.vgg_alexnet.AlexNet
weights: https://download.pytorch.org/models/alexnet-owt-7be5be79.pth  # torchvision's; or a file
size: 224
output: fc7
train_from: ${recipe.train_from}
