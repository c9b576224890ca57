"""Decides what each step computes, and keeps the books of both caches. Does no I/O."""

from .scheduler import Scheduler, Step

__all__ = ["Scheduler", "Step"]
