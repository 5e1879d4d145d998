"""What each release wrote and answered, as build_scripts/record_release.py recorded it.

These tests use only what is public, so a change that has to edit one of them breaks somebody's program.
"""

import platform
import shutil

import pytest

from released.driving import RELEASES


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """A copy of every release's folder, so that a fault cannot reach the originals."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("The released bundles are for Linux on x86-64.")
    return shutil.copytree(RELEASES, tmp_path_factory.mktemp("released") / "as saved")


@pytest.fixture(scope="session")
def first(releases):
    """The folder of the first release, for tests that need any bundle or checkpoint."""
    return releases / "0.1.0"
