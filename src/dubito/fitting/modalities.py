"""All that a fit does differently on tables and on images."""

import base64
import io
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol, Self, final

import numpy as np
import torch
from PIL import Image

from dubito.architecture import Architecture
from dubito.arrays import Array, Floats
from dubito.data.encoded import Encoded, EncodedImages, EncodedTable
from dubito.data.images.features import EncodedFeatures
from dubito.nn.augmentation import Augmentation
from dubito.nn.conv_network import ConvNetwork, ImageEmbedding
from dubito.nn.embedding import TableEmbedding
from dubito.nn.inputs import Batch, ImageStore, ImageTensors, Source, TableTensors, as_images
from dubito.nn.likelihoods import Likelihood
from dubito.nn.networks import Network
from dubito.nn.table_networks import build_table_network
from dubito.outliers.image_vae import ImageVAE
from dubito.outliers.table_vae import TableVAE
from dubito.outliers.vae import VAE
from dubito.runtime.record import OutlierHistogram
from dubito.search.cost import Shape

_HISTOGRAMS = 6
_EDGES = np.linspace(-4, 4, 17)  # fixed, so that no edge is a row's value
_PICTURES = 12
_HARMLESS_IMAGES, _CHUNK = 3_000, 250


class Modality(Protocol):
    """Some rows of inputs, and the models that suit them."""

    def __len__(self) -> int: ...

    def take(self, rows: Array) -> Self: ...

    def source(self) -> Source: ...

    def shape(self, bins: int) -> Shape:
        """Of one row as it leaves the embedding."""

    def network(
        self, architecture: Architecture, likelihood: Likelihood, generator: torch.Generator
    ) -> Network:
        """A fresh network, whose embedding is fitted to these rows."""

    def vae(self, width: int, generator: torch.Generator) -> VAE: ...

    def portray(self, outliers: Batch) -> dict[str, Any]:
        """The fields of a `FitRecord` that show the outliers."""

    def harmless(
        self, augmentation: Augmentation, generator: torch.Generator
    ) -> EncodedImages | None:
        """Rows, some of them changed, that should not count as unfamiliar."""


def modality_of(inputs: Encoded) -> Modality:
    return Tables(inputs) if isinstance(inputs, EncodedTable) else Images(inputs)


@final
@dataclass(frozen=True)
class Tables:
    table: EncodedTable

    def __len__(self) -> int:
        return len(self.table)

    def take(self, rows: Array) -> "Tables":
        return Tables(self.table.take(rows))

    def source(self) -> TableTensors:
        return TableTensors.of(self.table)

    def shape(self, bins: int) -> Shape:
        return 1, 1, TableEmbedding(self.table, bins).width

    def network(
        self, architecture: Architecture, likelihood: Likelihood, generator: torch.Generator
    ) -> Network:
        embedding = TableEmbedding(self.table, architecture.bins)
        return build_table_network(architecture, embedding, likelihood, generator)

    def vae(self, width: int, generator: torch.Generator) -> VAE:
        return TableVAE(self.table, width, generator)

    def portray(self, outliers: Batch) -> dict[str, Any]:
        if isinstance(self.table, EncodedFeatures):  # they have no names that the user knows
            return {}
        numbers, names = self.table.numbers, self.table.layout.number_sources
        first_of_column = (i for i, name in enumerate(names) if name not in names[:i])
        varied = (i for i in first_of_column if len(np.unique(numbers[:, i])) > 3)
        histograms = (
            OutlierHistogram(
                names[i],
                _EDGES.tolist(),
                _shares(numbers[:, i]),
                _shares(outliers[0][:, i].numpy()),
            )
            for i in islice(varied, _HISTOGRAMS)
        )
        return {"outliers": tuple(histograms)}

    def harmless(self, augmentation: Augmentation, generator: torch.Generator) -> None:
        return None


@final
@dataclass(frozen=True)
class Images:
    images: EncodedImages

    def __len__(self) -> int:
        return len(self.images)

    def take(self, rows: Array) -> "Images":
        return Images(self.images.take(rows))

    def source(self) -> ImageStore:
        return ImageStore(self.images)

    def shape(self, bins: int) -> Shape:
        return self.images.shape

    def network(
        self, architecture: Architecture, likelihood: Likelihood, generator: torch.Generator
    ) -> Network:
        return ConvNetwork(architecture, ImageEmbedding(self.images), likelihood, generator)

    def vae(self, width: int, generator: torch.Generator) -> VAE:
        return ImageVAE(self.images.shape, width, generator)

    def portray(self, outliers: Batch) -> dict[str, Any]:
        pictures = as_images(ImageTensors(outliers[0][:_PICTURES])).load()
        return {"outlier_pictures": tuple(map(_png, pictures))}

    def harmless(
        self, augmentation: Augmentation, generator: torch.Generator
    ) -> EncodedImages | None:
        if not augmentation.names:
            return None
        rows = torch.randperm(len(self), generator=generator)[:_HARMLESS_IMAGES]
        source = self.take(rows.cpu().numpy()).source()
        chunks = (source.take(chunk) for chunk in torch.arange(len(rows)).split(_CHUNK))
        # Every other one stays as it is. Else an unchanged image would be the odd one out.
        halves = (
            half
            for chunk in chunks
            for half in (augmentation(ImageTensors(chunk[0][::2]), generator)[0], chunk[0][1::2])
        )
        return EncodedImages(np.concatenate([as_images(ImageTensors(h)).load() for h in halves]))


def _shares(column: Floats) -> list[float]:
    present = column[~np.isnan(column)].clip(_EDGES[0], _EDGES[-1])
    return [float(n) / max(len(present), 1) for n in np.histogram(present, _EDGES)[0]]


def _png(pixels: Array) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
