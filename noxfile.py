"""`nox -l` lists the sessions of gpumatrix.toml, and gpumatrix's own tests, lint and benchmarks."""

import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).resolve().parent / "src"))
from gpumatrix.nox import register

register(__file__)


def install(session: nox.Session, group: str) -> None:
    session.install("-e", ".", *nox.project.dependency_groups(nox.project.load_toml(), group))


@nox.session(default=False, reuse_venv=True)
def tests(session: nox.Session) -> None:
    """The quick tests, the main job and the faults."""
    install(session, "test")
    session.run("pytest", "-n", "3", "--dist", "loadgroup", "-m", "not slow", *session.posargs)


@nox.session(name="tests-full", default=False, reuse_venv=True)
def tests_full(session: nox.Session) -> None:
    """The slow rest."""
    install(session, "test")
    session.run("pytest", "-n", "4", "--dist", "loadgroup", "-m", "slow", *session.posargs)


@nox.session(default=False, reuse_venv=True)
def lint(session: nox.Session) -> None:
    """ruff, strict mypy, the layers of the packages, and actionlint."""
    install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")
    tools = Path(session.create_tmp(), "tools").resolve()
    session.run("python", ".ci/install_tools.py", str(tools))
    session.run(str(tools / "bin/actionlint"), f"-shellcheck={tools}/bin/shellcheck", external=True)


@nox.session(default=False, reuse_venv=True)
def bench(session: nox.Session) -> None:
    """Each speed goal beside its baseline."""
    install(session, "test")
    session.run("python", "-m", "benchmarks", *session.posargs)
