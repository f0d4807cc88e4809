"""All of `assess` outside Python: one traced graph, written as ONNX or compiled to C."""
