# moved
from dubito.data.frames import check_distinct as check_distinct
from dubito.data.frames import find_name as find_name
from dubito.data.frames import match_names as match_names
from dubito.errors import listed as listed
from dubito.errors import warn as warn
