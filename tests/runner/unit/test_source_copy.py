"""A private copy of a checkout has a repository of its own."""

import pytest
from harness import git

from gpumatrix.build.source_copy import update_copy
from gpumatrix.store import sources

LOCAL = ("-c", "protocol.file.allow=always")


def repository(folder):
    folder.mkdir()
    (folder / "file").write_text(folder.name)
    git(folder, "init", "--initial-branch=main")
    git(folder, "add", "file")
    git(folder, "commit", "--message", "First")
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", ["clone", "worktree", "worktree of a bare clone"])
def test_git_in_the_copy_sees_the_commit_and_leaves_the_users_repository_alone(tmp_path, kind):
    users = tmp_path / "users"
    users.mkdir()
    source = repository(users / "clone")
    git(source, *LOCAL, "submodule", "add", repository(tmp_path / "library"), "third/library")
    git(source, "commit", "--message", "Add a library")
    if "bare" in kind:
        git(users, "clone", "--bare", source, "bare")
        source = users / "bare"
    if "worktree" in kind:
        git(source, "worktree", "add", "-b", "topic", users / "worktree")
        source = users / "worktree"
        git(source, *LOCAL, "submodule", "update", "--init")
        git(source, "commit", "--allow-empty", "--message", "Only on the topic")
    copy = tmp_path / "copy"
    copy.mkdir()
    if "worktree" in kind:  # as an earlier release left it
        (copy / ".git").write_bytes((source / ".git").read_bytes())
    files = sources.Scan(sources.checkout_files(source), source).index
    update_copy(source, copy, files, {})
    update_copy(source, copy, files, files)
    head, before = git(source, "rev-parse", "HEAD"), contents(users)

    assert (git(copy, "rev-parse", "HEAD"), git(copy, "status", "--porcelain")) == (head, "")
    git(copy, *LOCAL, "submodule", "update", "--init", "--recursive")
    for folder in (copy / "third/library", copy):
        assert git(folder, "rev-parse", "--show-toplevel") == str(folder)
        git(folder, "config", "user.note", "written by a build")
        git(folder, "commit", "--allow-empty", "--message", "By a build")
    assert contents(users) == before
