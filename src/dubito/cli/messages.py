# moved
from dubito.cli.output import answer as answer
from dubito.cli.output import tell as tell
