"""The fitted model, its file, and prediction on ONNX Runtime."""
