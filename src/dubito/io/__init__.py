"""Files to frames and arrays. What the cells mean is decided in `dubito.data`."""
