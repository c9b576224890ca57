"""Programs that run in a peer's own environment, so they import nothing from outside this folder.

They are started as `python -m drivers.NAME`.
"""
