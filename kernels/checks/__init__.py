"""Checks any back end against the reference, and falls back to it where a kernel is wrong."""
