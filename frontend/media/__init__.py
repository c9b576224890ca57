"""Turns images and videos into encoder items: fetching, decoding, caching, and their limits."""

from .sources import ImageSource

__all__ = ["ImageSource"]
