"""One self-contained HTML page about a model, for a reviewer to file."""
