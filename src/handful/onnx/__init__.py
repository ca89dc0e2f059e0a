"""ONNX graph builders, int8 quantization and ONNX Runtime sessions."""
