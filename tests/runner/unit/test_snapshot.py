"""A build tree is listed, restored and cleared whatever a test has left in it."""

import stat
from types import SimpleNamespace

import pytest

from gpumatrix.build import cmake_trees
from gpumatrix.build.snapshot import Snapshot, clear


@pytest.fixture
def workspace(tmp_path):
    folders = {name: tmp_path / name for name in ("build", "prepared", "python")}
    folders["build"].mkdir()
    return SimpleNamespace(tree=tmp_path, shares_prepared=True, is_copy=False, mount_points=set(), **folders)


def nest(folder):
    for _ in range(1100):
        (folder := folder / "d").mkdir()
    (folder / "file").touch()


def test_deeply_nested_folders_of_a_launch_are_undone(workspace):
    Snapshot(workspace).take()
    nest(workspace.build)
    assert not Snapshot(workspace).is_intact()
    assert Snapshot(workspace).restore() == set()
    assert not list(workspace.build.iterdir())


@pytest.mark.parametrize("kept_names", [(), ("CMakeFiles",)])
def test_deeply_nested_folders_of_a_build_are_searched_and_cleared(workspace, kept_names):
    nest(workspace.build)
    assert cmake_trees.find([workspace.build], []) == []
    clear(workspace.build, (), kept_names)
    assert not list(workspace.build.iterdir())


def test_closed_folders_are_listed_and_stay_closed(workspace):
    (inner := workspace.build / "a/b").mkdir(parents=True)
    (inner / "file").touch()
    inner.chmod(0)
    inner.parent.chmod(0o100)
    assert "build/a/b/file" in Snapshot(workspace).listing()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (inner.parent, inner)] == [0o100, 0]
