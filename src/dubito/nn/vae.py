# moved
from dubito.nn.outliers import VAE as VAE
from dubito.nn.outliers import ImageVAE as ImageVAE
from dubito.nn.outliers import TableVAE as TableVAE
from dubito.nn.outliers import TensorVAE as TensorVAE
