"""From a trained network to a deterministic ONNX graph."""
