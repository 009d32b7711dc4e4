# Any timm model, selected by encoder.name.
_target_: cois_lightning.models.encoders.timm_backbone.TimmBackbone
name: resnet50.a1_in1k  # any timm model name, with its pretrained tag
weights: timm/${.name}
size: null  # by default the model's native input size
train_from: ${recipe.train_from}
