"""Each method is a function `(problem, run) -> Trained`, named in `config.METHODS`."""
