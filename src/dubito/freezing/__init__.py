"""From a PyTorch module to a self-contained ONNX graph."""
