"""Layers that the encoders are built from: transformer, int8 and deterministic pooling layers."""
