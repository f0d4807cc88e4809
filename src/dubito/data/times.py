# moved
from dubito.data.splits import LATEST_SHARE as LATEST_SHARE
from dubito.data.splits import Times as Times
