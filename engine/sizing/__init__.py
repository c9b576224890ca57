"""How much memory and compute a host has, and how a model is fitted into them."""
