import shlex

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

import leaflift
from leaflift.cli.main import main
from tests.support.public_data import DATA_DIRECTORY
from tests.support.requirements import IS_FULL_RUN

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: deselected unless LEAFLIFT_TEST_ALL is set")


def pytest_collection_modifyitems(config, items):
    if not IS_FULL_RUN:
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture
def ws():
    """Yield an empty in-memory workspace, whose `notes` attribute collects its warnings."""
    with leaflift.connect(":memory:") as workspace:
        workspace.notes = []
        workspace.on_note = workspace.notes.append
        yield workspace


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Return a function that runs a command line in `tmp_path` and asserts its exit `status`."""
    monkeypatch.chdir(tmp_path)
    for variable in ("LEAFLIFT_DB", "LEAFLIFT_ENGINE"):
        monkeypatch.delenv(variable, raising=False)

    def invoke_command(command_line, *extra_arguments, status=0):
        arguments = [*shlex.split(command_line), *map(str, extra_arguments)]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke_command


@pytest.fixture(scope="session")
def public_data():
    """Return the directory of the public data sets, or skip the test if it doesn't exist."""
    if not DATA_DIRECTORY.is_dir():
        pytest.skip("the public data sets are missing; set LEAFLIFT_TEST_DATA to their directory")
    return DATA_DIRECTORY
