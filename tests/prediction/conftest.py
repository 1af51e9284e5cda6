import pytest

from tests.prediction.models import imported, tables, train


@pytest.fixture(scope="session")
def pets(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("data") / "pets", *tables())


@pytest.fixture(scope="session")
def model(tmp_path_factory, pets):
    path = tmp_path_factory.mktemp("model") / "gcn.safetensors"
    train(path, pets)
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"
