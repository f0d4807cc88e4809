# moved
from dubito.sessions import check_graph as check_graph
