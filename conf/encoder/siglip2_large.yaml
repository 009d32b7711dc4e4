# SigLIP2 large.
defaults: [siglip2_base, _self_]
name: vit_large_patch16_siglip_256.v2_webli
weights: google/siglip2-large-patch16-256
