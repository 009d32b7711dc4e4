# SigLIP2 base, a text-image model.
defaults: [timm, _self_]
_target_: cois_lightning.models.encoders.siglip.Siglip
name: vit_base_patch16_siglip_224.v2_webli
weights: google/siglip2-base-patch16-224
int8: ${int8}
