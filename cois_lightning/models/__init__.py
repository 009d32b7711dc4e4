"""The models, as plain PyTorch modules that depend on neither Lightning nor image I/O.

`SentimentModel` combines a global encoder, a region branch, a fusion and a head. Equation numbers
marked "COIS" refer to the paper that the package implements.

Constructor keywords are the keys of a saved model's `model.json`, and the attribute names of
submodules, parameters and buffers are the keys of its `weights.safetensors`. Renaming either
requires a new format version. The order in which layers are constructed determines their random
initialization.
"""
