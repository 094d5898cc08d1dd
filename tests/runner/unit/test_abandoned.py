import os

from gpumatrix.supervisor.scratch import AbandonedFiles


def test_only_a_new_file_that_nothing_has_open_is_removed(tmp_path):
    (tmp_path / "mpi-earlier").write_text("x")
    files = AbandonedFiles([f"{tmp_path}/mpi-*"])
    for name in ("mpi-abandoned", "mpi-in-use", "another"):
        (tmp_path / name).write_text("x")
    (tmp_path / "mpi-being-made").touch()
    (tmp_path / "mpi-link").symlink_to("another")
    os.mkfifo(tmp_path / "mpi-pipe")
    before = set(os.listdir(tmp_path))
    with (tmp_path / "mpi-in-use").open():
        files.remove()
    assert before - set(os.listdir(tmp_path)) == {"mpi-abandoned"}
