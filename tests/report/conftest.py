from contextlib import chdir

import pytest

from report.samples import awkward_run


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    with chdir(folder):
        return awkward_run(folder / "run")
