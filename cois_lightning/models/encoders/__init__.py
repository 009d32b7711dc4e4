"""Encoders: neural networks and handcrafted descriptors that describe an entire image."""
