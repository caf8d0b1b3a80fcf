from functools import cache

import pytest

pytest.importorskip("transformers")
pytest.importorskip("peft")


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a tiny model, which is saved once."""
    from tests.pretrained.tiny import save_model

    return cache(lambda kind, **options: save_model(tmp_path_factory.mktemp(kind), kind, **options))
