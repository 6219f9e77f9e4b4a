"""A finished run as a file that other programs can serve: ONNX, or safetensors for PyTorch."""
