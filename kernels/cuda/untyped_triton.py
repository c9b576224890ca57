"""Triton, hidden from the type checker.

A jitted function is not Python: Triton converts its arguments, and checks its types as it compiles.
"""

from typing import TYPE_CHECKING, Any

__all__ = ["tl", "triton"]

if TYPE_CHECKING:

    class tl(Any): ...

    class triton(Any): ...

else:
    import triton
    import triton.language as tl
