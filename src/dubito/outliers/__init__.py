"""Makers of unfamiliar inputs."""
