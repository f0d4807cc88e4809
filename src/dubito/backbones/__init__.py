"""A pretrained network under a head.

`pretrained` and `hub` load it, `graphs` freezes it, `selection` chooses its size and precision, and
`cache` keeps its features.
"""
