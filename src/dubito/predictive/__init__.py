"""From a mixture of predictive distributions to answers that a person can act on."""
