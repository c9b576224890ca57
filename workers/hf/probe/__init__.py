"""Finds out, before any weights are downloaded, whether and how a model can be served.

It runs the processor, and the model at full size on stand-ins for its weights. Whatever the engine
will assume of either is tested here, and one that fails is refused with the reason.
"""


class Unservable(Exception):
    """Its message completes "it cannot be served, because ..."."""
