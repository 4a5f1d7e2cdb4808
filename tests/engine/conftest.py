import pytest

from tests.support import servers
from tests.support.requirements import require_dependency


@pytest.fixture(scope="session")
def postgres():
    require_dependency(servers.find_postgres_binaries(), "PostgreSQL's server")
    with servers.start_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def spark():
    require_dependency(servers.has_spark(), "pyspark with Java (make .venv/.has-spark)")
    with servers.start_spark() as cluster:
        yield cluster


@pytest.fixture(
    scope="session",
    params=[
        pytest.param("postgres", marks=pytest.mark.xdist_group("postgres")),
        pytest.param("spark", marks=[pytest.mark.xdist_group("spark"), pytest.mark.slow]),
    ],
)
def server(request):
    return request.getfixturevalue(request.param)
