"""A whole model as one ONNX file: raw inputs in, the columns of `assess` out."""
