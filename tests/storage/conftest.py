import pytest

from storage.store import Store
from storage.volumes import Volumes


@pytest.fixture
def volumes(tmp_path):
    store = Store(tmp_path / "store")
    store.open_for_writing()
    return Volumes(store)
