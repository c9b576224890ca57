import functools

import pytest
import torch

from support.tiny_families import PUBLISHED


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny models gain nothing from more threads, which on a busy machine only add waiting."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """The folder of a tiny checkpoint, by its name in PUBLISHED."""
    return functools.cache(lambda name: PUBLISHED[name](tmp_path_factory.mktemp(name)))
