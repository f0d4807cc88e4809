"""From a training set to a model: a recipe per method over one training loop."""
