"""Export a model for ONNX Runtime, with a prediction script that needs no torch."""
