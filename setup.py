"""Builds the CPU kernels: a plain C library, which needs neither Python's headers nor PyTorch."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("kernels/cpu/csrc")
FLAGS = [
    "-std=gnu11",
    "-O3",
    "-g0",
    "-pthread",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-fwrapv",  # sums of rounded NaNs may overflow; their scale discards them
    "-fno-strict-aliasing",  # a word of an operand is read as floats or as integers
    "-ffp-contract=off",  # a fused multiply-add in only some loops would break batch invariance
]

setup(
    include_package_data=False,  # a wheel needs only api.h, which pyproject.toml lists
    ext_modules=[
        Extension(
            "vergence.kernels.cpu._library",
            sources=sorted(map(str, SOURCES.glob("*.c"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
            libraries=["m"],
            optional=True,  # without a compiler, the reference serves
        )
    ],
)
