import pytest
from offers import decisions, learned


@pytest.fixture(scope="session")
def policy():
    return learned(decisions(3_000))
