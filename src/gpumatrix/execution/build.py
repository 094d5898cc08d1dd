"""Builds a tree when its inputs have changed, and only then."""

import json
import os
import re
import shutil
import time
from collections import Counter
from pathlib import Path

from gpumatrix import sources
from gpumatrix.execution.jobs import fill_all, workspace_job
from gpumatrix.execution.steps import run_step
from gpumatrix.execution.workspace import Workspace
from gpumatrix.paths import digest, read_state, write_whole
from gpumatrix.placeholders import fill, fill_shell
from gpumatrix.runtime.agent import Agent, in_thread
from gpumatrix.scheduler import Demand

# ccache skips nvcc unless it is the CUDA launcher too.
_USE_CCACHE = (
    "if command -v ccache >/dev/null; then export "
    + " ".join(
        f"CMAKE_{language}_COMPILER_LAUNCHER=${{CMAKE_{language}_COMPILER_LAUNCHER-ccache}}"
        for language in ("C", "CXX", "CUDA")
    )
    + "; fi\n"
)
# A binary whose target was removed would otherwise stay, and run.
_REMOVE_DEAD_TARGETS = "test ! -e {build}/build.ninja || ninja -C {build} -t cleandead >/dev/null || true"
_BUILD_FILE = re.compile(r"(CMakeLists\.txt|[Mm]akefile|\.cmake|\.mk)$")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


class Mirror:
    """The private copy of the source, for projects that have `source = "copy"`."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._source = workspace, workspace.context.project.source
        self._state = workspace.tree / "mirror.json"
        self._wanted = workspace.source != self._source
        self.files: sources.Index = {}
        self._key = ""

    def scan(self) -> None:
        if self._wanted:
            self.files = sources.index(sources.checkout_files(self._source), read_state(self._state).get("files", {}))
            self._key = digest(sources.contents(self.files), sources.git(self._source, "rev-parse", "HEAD"))

    def is_current(self) -> bool:
        return not self._wanted or read_state(self._state).get("key") == self._key

    def update(self) -> None:
        before: sources.Index = read_state(self._state).get("files", {})
        # Should we be interrupted, the files that were to change count as unknown.
        changing = {path for path in before | self.files if before.get(path, [])[3:] != self.files.get(path, [])[3:]}
        write_whole(self._state, json.dumps({"files": before | dict.fromkeys(changing, sources.UNKNOWN)}))
        sources.mirror(self._source, self._workspace.source, self.files, before)
        write_whole(self._state, json.dumps({"key": self._key, "files": self.files}))


class Build:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._project = workspace, workspace.context.project
        self._table = self._project.manifest.build
        self._state = workspace.tree / "build.json"
        settings = self._project.manifest.project
        self._recipe = digest(self._table.run, self._table.env, settings.env, settings.path)
        self._forced = workspace.context.options.rebuild
        self._files: sources.Index = {}
        self.mirror = Mirror(workspace)

    @property
    def key(self) -> str:
        return digest(self._recipe, sources.contents(self._files))

    @property
    def generation(self) -> str:
        """Changes whenever the tree is emptied, with all that prepare steps put there."""
        return str(read_state(self._workspace.tree / "generation.json").get("emptied"))

    def scan(self) -> None:
        self.mirror.scan()
        if self._workspace.builds:
            self._files = self.mirror.files if self.mirror.files and not self._table.inputs else self._index_inputs()

    def _index_inputs(self) -> sources.Index:
        values = self._workspace.on_host | {"source": str(self._project.source)}
        patterns = [fill(each, values) for each in self._table.inputs or ["."]]
        inputs = sources.expand_inputs(self._project.source, patterns, f"{self._project.manifest.origin}: build.inputs")
        return sources.index(sources.files_in(inputs), read_state(self._state).get("files", {}))

    def is_current(self) -> bool:
        if not self._workspace.builds:
            return True
        return (
            not self._forced and read_state(self._state).get("finished") == self.key and self._workspace.build.exists()
        )

    async def run(self, agent: Agent, log: Path, mpi_version: str) -> None:
        workspace, context = self._workspace, self._workspace.context
        if self._needs_clean_tree():
            self._state.unlink(missing_ok=True)
            write_whole(workspace.tree / "generation.json", json.dumps({"emptied": time.time_ns()}))
            for path in workspace.build.iterdir():
                remove(path)
        self._save(finished=None)
        statistics = workspace.tree / "ccache.log"
        statistics.unlink(missing_ok=True)
        axes = (f"sm_{value}" if axis == "sm" else value for axis, value in workspace.axes.items())
        label = " ".join(["build", *axes])
        async with context.scheduler.claim(Demand(label, float("inf"), load=1)):
            with context.terminal.activity(label) as activity:
                job = workspace_job(workspace, log, mpi_version, alone=True)
                job["cwd"], job["env"] = workspace.build_values["source"], self._env(statistics)
                job["timeout"] = self._table.timeout * context.options.timeout_scale
                try:
                    for command in (*self._table.run, _REMOVE_DEAD_TARGETS):
                        job["shell"] = _USE_CCACHE + fill_shell(command, workspace.build_values)
                        await run_step(agent, job, "the build", activity)
                finally:
                    self._save(finished=None)
                if not self.mirror.files:
                    await in_thread(self._notice_edits)
                self._save(finished=self.key)
                self._forced = False
                activity.finish(f"built{_ccache_summary(statistics)}")

    def _notice_edits(self) -> None:
        """Nobody knows which version of a file the build read if it was edited meanwhile, so the next run rebuilds."""
        now, source = self._index_inputs(), self._project.source
        edited = {path for path, state in self._files.items() if now.get(path) != state}
        if self._project.manifest.project.source == "writable":  # the build's own writing is no edit
            if tracked := sources.git(source, "ls-files", "-z"):
                edited &= {str(source / os.fsdecode(name)) for name in tracked.split(b"\0")}
            self._files = now
        self._files |= dict.fromkeys(edited, sources.UNKNOWN)

    def _env(self, statistics: Path) -> dict[str, str]:
        workspace = self._workspace
        moved = workspace.build_values["source"] != str(workspace.tree / "source")
        return {
            **workspace.step_env(),
            **({"GPUMATRIX_SM": workspace.axes["sm"]} if "sm" in workspace.axes else {}),
            "CCACHE_DIR": str(workspace.ccache),
            "CCACHE_BASEDIR": workspace.build_values["source"] if moved else str(workspace.tree),
            "CCACHE_NOHASHDIR": "1",
            "CCACHE_COMPILERCHECK": "content",  # a compiler's mtime is that of its install
            "CCACHE_STATSLOG": str(statistics),
            **fill_all(self._project.manifest.project.env | self._table.env, workspace.build_values),
        }

    def _needs_clean_tree(self) -> bool:
        """Build tools go by mtimes and remember old options. Where that would mislead them, start afresh."""
        state = read_state(self._state)
        if self._forced or state.get("recipe") != self._recipe:
            return True
        before = sources.contents(state["files"])
        changed = {path: each for path, each in self._files.items() if before.get(path, each[3]) != each[3]}
        if self.mirror.files:  # its files get new mtimes, and what is built in it is not ours to remove
            return False
        may_leave_dead_targets = not (self._workspace.build / "build.ninja").exists()
        if may_leave_dead_targets and any(map(_BUILD_FILE.search, changed)):
            return True
        return any(int(mtime) <= state["at"] for _, mtime, _, _ in changed.values())

    def _save(self, finished: str | None) -> None:
        state = {"recipe": self._recipe, "files": self._files, "at": time.time_ns(), "finished": finished}
        write_whole(self._state, json.dumps(state))


def _ccache_summary(statistics: Path) -> str:
    counts = Counter(statistics.read_text(errors="replace").splitlines() if statistics.exists() else [])
    hits = counts["direct_cache_hit"] + counts["preprocessed_cache_hit"]
    total = hits + counts["cache_miss"]
    return f"; ccache had {hits} of {total} files" if total else ""
