"""What every method is given: a problem, a run, and one training loop."""
