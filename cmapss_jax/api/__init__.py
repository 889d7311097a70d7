"""The public functions for training and prediction. Commands only parse flags and call them."""
