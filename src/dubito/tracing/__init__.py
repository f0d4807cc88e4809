"""Writing ONNX by running NumPy code on arrays that record what is done to them."""
