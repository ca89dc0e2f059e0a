"""Inference backends, which map pixels to features: their protocol, loading and ONNX Runtime."""
