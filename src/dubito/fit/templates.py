"""The shapes of network that the methods start from on images."""

from dubito.architecture import Architecture, ConvBlock, Layer

LARGEST_SIDE = 40
"""That the templates were made for. Larger images are brought down to it by strided layers."""


def chain_template(name: str, side: int, depth: int | None = None) -> Architecture:
    """Tables 7 and 9 of Wang et al., and ResNet-50."""
    if name == "lenet":
        convolutions = (*_reducers(side, 64), _block(64, stride=2), _block(64, stride=2))
        return Architecture(input_convolutions=convolutions, layers=(Layer(128), Layer(128)))
    if name == "resnet50":
        deep = depth_template(name, side, None)
        return Architecture(input_convolutions=deep.convolutions, pooled=True)
    blocks = (
        ConvBlock((_conv(width, 2), _conv(width), _conv(width)), "projection")
        for width in (32, 64, 128, 256)
    )
    return Architecture(input_convolutions=(*_reducers(side, 32), *blocks), pooled=True)


def depth_template(name: str, side: int, depth: int | None) -> Architecture:
    """A Depth Uncertainty Network: an input block, then residual blocks in stages."""
    if name == "resnet50":
        stem, blocks = _block(64), _resnet50_blocks()
        if depth is not None:
            blocks += [blocks[-1]] * (depth - len(blocks))
            blocks = blocks[:depth]
    else:
        stem = _block(24, stride=2) if name == "lenet" else _block(32, stride=2)
        stages = (48, 96) if name == "lenet" else (64, 128)
        depth = 4 if depth is None else depth
        blocks = []
        for i in range(depth):
            stage = i * len(stages) // depth
            first_of_stage = i == 0 or stage > (i - 1) * len(stages) // depth
            layers = (_conv(stages[stage] // 2, 1 + first_of_stage), _conv(stages[stage]))
            blocks.append(ConvBlock(layers, "projection" if first_of_stage else "identity"))
    return Architecture(
        family="depth",
        input_convolutions=(*_reducers(side, stem.layers[0].width), stem),
        exit_convolutions=tuple(blocks),
        pooled=True,
    )


def joint_template(name: str, side: int, depth: int | None) -> Architecture:
    """The network of `auto`: a narrow trunk, then residual blocks at its last resolution."""
    if name == "lenet":
        first = ConvBlock((Layer(16, kernel=5, stride=2),))
        trunk, tail = [first, _block(32, stride=2), _block(48, stride=2)], Layer(64)
    else:
        trunk = [_block(16), _block(40, stride=2), _block(40), _block(80, stride=2), _block(80)]
        trunk, tail = [*trunk, _block(128, stride=2)], Layer(96)
    residual = ConvBlock((_conv(trunk[-1].layers[0].width),), "identity")
    return Architecture(
        family="joint",
        input_convolutions=(*_reducers(side, trunk[0].layers[0].width), *trunk),
        exit_convolutions=(residual,) * (depth or 0),
        pooled=name != "lenet",
        tail=tail,
        bayesian_layers=1,
    )


BY_FAMILY = {"chain": chain_template, "depth": depth_template, "joint": joint_template}


def _resnet50_blocks() -> list[ConvBlock]:
    blocks = []
    for stage, count in enumerate((3, 4, 6, 3)):
        width = 64 * 2**stage
        for i in range(count):
            stride = 2 if stage and not i else 1
            layers = (Layer(width, kernel=1), _conv(width, stride), Layer(4 * width, kernel=1))
            blocks.append(ConvBlock(layers, "identity" if i else "projection"))
    return blocks


def _reducers(side: int, width: int) -> list[ConvBlock]:
    """One strided layer for each doubling past the size that the templates were made for."""
    halvings = (-(-side // LARGEST_SIDE) - 1).bit_length()
    return [_block(width, stride=2)] * halvings


def _conv(width: int, stride: int = 1) -> Layer:
    return Layer(width, kernel=3, stride=stride)


def _block(width: int, stride: int = 1) -> ConvBlock:
    return ConvBlock((_conv(width, stride),))
