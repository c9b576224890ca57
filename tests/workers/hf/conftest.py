import functools
import warnings

import pytest

from vergence.bench.models.tiny import save_tiny_model


@pytest.fixture(scope="package")
def tiny_type(tmp_path_factory):
    """The folder of a tiny checkpoint, by its model type in transformers."""

    @functools.cache
    def save(model_type):
        with warnings.catch_warnings(action="ignore"):
            save_tiny_model(model_type, folder := tmp_path_factory.mktemp(model_type))
        return folder

    return save
