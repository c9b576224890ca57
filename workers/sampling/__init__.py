"""Turns a step's logits into tokens: the sampler, grammar masks and draft verification."""
