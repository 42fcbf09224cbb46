import pytest
from board import Board


@pytest.fixture(scope="session")
def board(tmp_path_factory):
    return Board(tmp_path_factory.mktemp("board"))
