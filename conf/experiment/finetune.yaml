# @package _global_
# Fine-tune SigLIP2 with LoRA, starting from its linear probe.
defaults:
  - override /model: transfer
  - override /encoder: siglip2_base
  - override /head: probe_initialized
  - override /recipe: finetune

model:
  name: finetune
calibrate: true
