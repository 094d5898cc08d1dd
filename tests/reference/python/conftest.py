import engines
import pytest
from engines.interface import Unsupported
from families import session_family

pytest.register_assert_rewrite("checks")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Unsupported as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="session")
def engine():
    return engines.current()


@pytest.fixture(scope="session")
def checkpoint(engine):
    family = session_family()
    return family.real[0] if engine.real_checkpoints else family.miniature
