# moved
from dubito.tracing import Graph as Graph
