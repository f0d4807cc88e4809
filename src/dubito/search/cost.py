"""What a convolutional network costs to run."""

from dubito.architecture import Architecture


def multiply_adds(architecture: Architecture, shape: tuple[int, int, int]) -> int:
    """For one image and one draw, less the output layer and any adaption layers."""
    (height, width, channels), total = shape, 0
    for block in architecture.convolutions:
        block_channels = channels
        for layer in block.layers:
            height, width = -(-height // layer.stride), -(-width // layer.stride)
            total += height * width * channels * layer.width * (layer.kernel or 1) ** 2
            channels = layer.width
        if block.skip == "projection":
            total += height * width * block_channels * channels
    fan_in = channels if architecture.pooled else channels * height * width
    for layer in architecture.head:
        total += (architecture.depth + 1) * fan_in * layer.width
        fan_in = layer.width
    return total * architecture.members
