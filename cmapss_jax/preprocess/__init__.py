"""Pure functions from a fleet to model inputs: `fit_*` estimates statistics, and `apply` uses them."""
