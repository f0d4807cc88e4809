"""Where each public set is published, and the SHA-256 that it must have.

The digests of CIFAR-10 and SVHN are those that public code quotes for the makers' files. The others
are of the content of the copies behind our figures, so they do not depend on how it is packed.
"""

import gzip
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from dubito_bench.public import formats


@dataclass(frozen=True)
class Source:
    """One download, and the files of the data folder that are made from it."""

    files: tuple[str, ...]
    addresses: tuple[str, ...] = ()  # tried in turn
    sha256: str = ""
    content: Callable[[bytes], bytes] = bytes  # what the digest covers
    convert: Callable[[bytes], Sequence[bytes]] = lambda content: [content]
    by_hand: str = ""  # where to get it, if that takes an account


_MNIST = ("http://yann.lecun.com/exdb/mnist", "https://storage.googleapis.com/cvdf-datasets/mnist")
_FASHION = ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",)
_UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases"
_DUN = "https://javierantoran.github.io/assets/datasets/UCI_for_sharing.zip"

_MNIST_DIGESTS = {
    "train-images-idx3": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}
_FASHION_DIGESTS = {
    "t10k-images-idx3": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_ADULT_DIGESTS = {
    "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
    "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
}
_UCI_DIGESTS = {
    "boston": "07d829921a79d1e02809c9424a482c9e42c2ff970bef63b1edced3534a6d1aa7",
    "concrete": "42e854bb5bbdd09cb6568384bcdf2d47425966b5dc176a03f2aae38dff49af31",
    "energy": "8712c63b4dd3ab84daa0b387f8832979124e5c61af6ff83d5124d2df056da7e5",
    "kin8nm": "09426e764ebb1037d2743a4de194ba836301a5fd8b709344c0486f571ff81e15",
    "naval": "c0f15b2633e586ac17bb709e7cf84e12508dfd42225ba96e8be54c9eca13de47",
    "power": "f8e0fae8be55be30d3c6525be7385718c3754ea8a8cdb1c54e36b89e7965681f",
    "protein": "340f39eb5a9c9cffff2207cc101a4d4e79b277be51d2ca5828aaace6ff6d5260",
    "wine": "ca37623c2e55be510a1d238763452a104900f9046c7cf60b659f0dac67adc0b9",
    "yacht": "709a40782b83f56138d932c85d9f3f3935f1c6489e1fbd27186899ea2565c607",
}


def _idx(name: str, sites: Sequence[str], digests: dict[str, str]) -> list[Source]:
    return [
        Source(
            (f"{name}/{stem}-ubyte.gz",),
            tuple(f"{site}/{stem}-ubyte.gz" for site in sites),
            digest,
            content=gzip.decompress,
            convert=lambda content: [gzip.compress(content, 1)],
        )
        for stem, digest in digests.items()
    ]


def _regression(name: str) -> list[Source]:
    files = tuple(f"uci/{name}.{ending}" for ending in ("csv", "splits.json", "gap-splits.json"))
    content = partial(formats.uci_content, name)
    return [Source(files, (_DUN,), _UCI_DIGESTS[name], content, formats.uci)]


SOURCES: dict[str, list[Source]] = {
    "mnist": _idx("mnist", _MNIST, _MNIST_DIGESTS),
    "fashion-mnist": _idx("fashion-mnist", _FASHION, _FASHION_DIGESTS),
    "cifar10": [
        Source(
            ("cifar10/train.npz", "cifar10/test.npz"),
            ("https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",),
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
            convert=formats.cifar10,
        )
    ],
    "svhn": [
        Source(
            ("svhn/test.npz",),
            ("http://ufldl.stanford.edu/housenumbers/test_32x32.mat",),
            "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
            convert=formats.svhn,
        )
    ],
    **{name: _regression(name) for name in _UCI_DIGESTS},
    "adult": [
        Source((f"tables/{file}",), (f"{_UCI}/adult/{file}",), digest)
        for file, digest in _ADULT_DIGESTS.items()
    ],
    "bank": [
        Source(
            ("tables/bank.csv",),
            (f"{_UCI}/00222/bank.zip",),
            "dc8d576e9bda0f41ee891251bd84bab9a39ce576cba715aac08adc2374a01fde",
            content=formats.bank_content,
        )
    ],
    "heart-cleveland": [
        Source(
            ("tables/heart-cleveland.csv",),
            (f"{_UCI}/heart-disease/processed.cleveland.data",),
            "a74b7efa387bc9d108d7d0115d831fe9b414b29ae7124f331b622b4efa0427c8",
            convert=formats.heart,
        )
    ],
    "heart": [Source(("tables/heart.csv",), by_hand="Kaggle's johnsmith88/heart-disease-dataset")],
    "loan": [Source(("tables/loan.csv",), by_hand="Kaggle's ninzaami/loan-predication")],
}
