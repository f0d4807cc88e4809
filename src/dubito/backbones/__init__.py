"""Pretrained networks: loading one, freezing it as a graph, and running it once per image."""
