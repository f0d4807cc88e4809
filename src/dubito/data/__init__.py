"""Tables to arrays: files, column types, targets and splits."""
