import pytest

from tests.heads.text.support import make_encoder, write_graph


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_graph(tmp_path_factory.mktemp("data"))


@pytest.fixture
def train(encoder, data):
    """The start of a command."""
    return f"kgtrain train {data} --encoder {encoder} --seed 1 --precision float32 --num_thread 1"
