# CLIP's ViT-B/16.
defaults: [timm, _self_]
_target_: cois_lightning.models.encoders.timm_backbone.ClipBackbone
name: vit_base_patch16_clip_quickgelu_224.openai
weights: timm/vit_base_patch16_clip_224.openai:open_clip_model.safetensors
