# moved
from dubito.data.cells import as_markers as as_markers
from dubito.data.cells import marker_list as marker_list
