"""Models that are symbolic links out of their folder."""

from pathlib import Path

import pytest

from gpumatrix.runtime.base import Bind
from gpumatrix.workspace import mounts


def write(path, text="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def models(tmp_path):
    """One model is a download cache's snapshot, behind a link to a link. Its files are links again."""
    snapshot, models = tmp_path / "hub/snapshots/abc", tmp_path / "models"
    for folder in (snapshot, models / "family"):
        folder.mkdir(parents=True)
    for number in range(40):
        write(tmp_path / f"hub/blobs/{number}", f"{number} ")
        (snapshot / f"shard-{number}").symlink_to(f"../../blobs/{number}")
    (tmp_path / "disk/one/two").mkdir(parents=True)
    (tmp_path / "disk/one/two/latest").symlink_to(snapshot)
    (models / "family/llama").symlink_to(tmp_path / "disk/one/two/latest")
    write(tmp_path / "beside/file", "beside")
    write(tmp_path / "beside/private")
    (models / "file").symlink_to("../beside/file")
    for name, target in (("gone", "nowhere"), ("loop", "loop"), ("up", "."), ("python", "/usr/bin/env")):
        (models / name).symlink_to(target)
    return models


def test_linked_models_are_there_and_read_only(gpumatrix, project, builtin_image, models):
    folder = project("""
        container.mounts = { from = "{models}", to = "/data/models" }
        [suites.s]
        launches = [
          { name = "a", command = "cd {models}; cat family/llama/shard-3[89] file", expect = "38 39 beside" },
          { name = "moved", command = "cd /data/models; cat family/llama/shard-7 file", expect = "7 beside" },
          { name = "no-more", command = "! touch {models}/file && ! cat {models}/../beside/private" },
        ]
    """)
    result = gpumatrix("run", "s", "--runtime", "docker", "--models", models, cwd=folder)
    assert result.code == 0, result


def test_a_required_link_into_the_hosts_system_is_refused_before_the_build(gpumatrix, project, builtin_image, models):
    folder = project("""
        build.run = "true"
        suites.s.launches = { name = "a", command = "true", requires = "{models}/python" }
    """)
    result = gpumatrix("run", "s", "--runtime", "docker", "--models", models, cwd=folder)
    assert result.code == 3 and "cannot be mounted at /usr/bin/env" in result.stderr, result
    assert "build" not in result.stdout
    assert gpumatrix("run", "s", "--runtime", "host", "--models", models, cwd=folder).code == 0


def test_many_files_of_one_folder_share_a_mount(models, tmp_path):
    search = mounts.LinkSearch([Bind(models, str(models))])
    assert search.search(models)
    assert {
        (each.source.relative_to(tmp_path), Path(each.target).relative_to(tmp_path)) for each in search.binds()
    } == {
        (Path("beside/file"), Path("beside/file")),
        (Path("hub/snapshots/abc"), Path("disk/one/two/latest")),
        (Path("hub/blobs"), Path("disk/one/blobs")),
    }


def test_a_required_path_is_found_where_the_search_gives_up(models, tmp_path, monkeypatch):
    monkeypatch.setattr(mounts, "MOST_ENTRIES", 1)
    search = mounts.LinkSearch([Bind(models, str(models))])
    search.require(models / "family/llama/shard-5")
    assert not search.search(models)
    assert Bind(tmp_path / "hub/blobs/5", str(tmp_path / "disk/one/blobs/5")) in search.binds()


def test_neither_a_home_folder_nor_a_program_is_mounted(tmp_path):
    write(tmp_path / "home/.ssh/key")
    (models := tmp_path / "models").mkdir()
    for name in [*(f"{number}.bin" for number in range(20)), "conda/bin/python"]:
        write(tmp_path / "home" / name)
        (models / Path(name).name).symlink_to(tmp_path / "home" / name)
    search = mounts.LinkSearch([Bind(models, str(models))])
    search.search(models)
    assert {each.source for each in search.binds()} == set((tmp_path / "home").glob("*.bin"))


def test_a_required_link_of_the_source_may_lead_into_the_image(gpumatrix, project, builtin_image):
    folder = project('suites.s.launches = { name = "a", command = "./env true", requires = "env" }')
    (folder / "env").symlink_to("/usr/bin/env")
    assert gpumatrix("run", "s", "--runtime", "docker", cwd=folder).code == 0
