"""Exports a model as one ONNX file."""
