"""The caller's tables, images and tensors as arrays: kinds of column, schemas, targets, splits."""
