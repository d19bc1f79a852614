"""Gaussian splatting: the model, its training and its three rasterisers."""
