"""Bayesian architecture search (Wang, Zhao, Shumailov and Mullins, 2022)."""
