# moved
from dubito.backbones import LEAST_TIME_SHARE as LEAST_TIME_SHARE
from dubito.backbones import Extraction as Extraction
