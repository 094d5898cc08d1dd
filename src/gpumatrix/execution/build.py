"""Builds a tree when its inputs have changed, and only then."""

import json
import re
import time
from collections import Counter
from pathlib import Path

from gpumatrix._released import once_took
from gpumatrix.execution.context import Activity
from gpumatrix.execution.jobs import fill_all, workspace_job
from gpumatrix.execution.source_copy import Mirror
from gpumatrix.execution.steps import run_step
from gpumatrix.execution.workspace import Workspace
from gpumatrix.machine.scheduler import Demand
from gpumatrix.manifest.placeholders import fill, fill_shell
from gpumatrix.runtime.agent import Agent, in_thread
from gpumatrix.store import sources
from gpumatrix.store.git import git, split_paths
from gpumatrix.store.paths import digest, read_state, remove, write_whole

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
        if not self._workspace.builds:
            return
        mirror_has_all = self.mirror.files and not self._table.inputs
        self._files = self.mirror.files if mirror_has_all else self._index_inputs()

    def _index_inputs(self) -> sources.Index:
        values = self._workspace.on_host | {"source": str(self._project.source)}
        patterns = [fill(each, values) for each in self._table.inputs or ["."]]
        inputs = sources.expand_inputs(self._project.source, patterns, f"{self._project.manifest.origin}: build.inputs")
        return sources.index(sources.files_in(inputs), read_state(self._state).get("files", {}))

    def is_current(self) -> bool:
        if not self._workspace.builds:
            return True
        if self._forced or not self._workspace.build.exists():
            return False
        return read_state(self._state).get("finished") == self.key

    @once_took("mpi_version", 3)
    async def run(self, agent: Agent, log: Path) -> None:
        workspace, context = self._workspace, self._workspace.context
        if self._needs_clean_tree():
            self._empty_tree()
        self._save(finished=None)
        statistics = workspace.tree / "ccache.log"
        statistics.unlink(missing_ok=True)
        axes = (f"sm_{value}" if axis == "sm" else value for axis, value in workspace.axes.items())
        label = " ".join(["build", *axes])
        async with context.scheduler.claim(Demand(label, float("inf"), load=1)):
            with context.activity(label) as activity:
                await self._run_commands(agent, log, statistics, activity)
                if not self.mirror.files:
                    await in_thread(self._notice_edits)
                self._save(finished=self.key)
                self._forced = False
                activity.finish(f"built{_ccache_summary(statistics)}")

    def _empty_tree(self) -> None:
        self._state.unlink(missing_ok=True)
        write_whole(self._workspace.tree / "generation.json", json.dumps({"emptied": time.time_ns()}))
        for path in self._workspace.build.iterdir():
            remove(path)

    async def _run_commands(self, agent: Agent, log: Path, statistics: Path, activity: Activity) -> None:
        workspace = self._workspace
        job = workspace_job(workspace, log, alone=True)
        job["cwd"], job["env"] = workspace.build_values["source"], self._env(statistics)
        job["timeout"] = self._table.timeout * workspace.context.options.timeout_scale
        try:
            for command in (*self._table.run, _REMOVE_DEAD_TARGETS):
                job["shell"] = _USE_CCACHE + fill_shell(command, workspace.build_values)
                await run_step(agent, job, "the build", activity, kind="build")
        finally:
            self._save(finished=None)

    def _notice_edits(self) -> None:
        """Nobody knows which version of a file the build read if it was edited meanwhile, so the next run rebuilds."""
        now, source = self._index_inputs(), self._project.source
        edited = {path for path, state in self._files.items() if now.get(path) != state}
        if self._project.manifest.project.source == "writable":  # the build's own writing is no edit
            if tracked := split_paths(git(source, "ls-files", "-z")):
                edited &= {str(source / name) for name in tracked}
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
        if self.mirror.files:  # its files get new mtimes, and what is built in it is not ours to remove
            return False
        before = sources.contents(sources.as_index(state["files"]))
        changed = {path: file for path, file in self._files.items() if path in before and before[path] != file.content}
        may_leave_dead_targets = not (self._workspace.build / "build.ninja").exists()
        if may_leave_dead_targets and any(map(_BUILD_FILE.search, changed)):
            return True
        return any(file.mtime <= state["at"] for file in changed.values())

    def _save(self, finished: str | None) -> None:
        state = {"recipe": self._recipe, "files": self._files, "at": time.time_ns(), "finished": finished}
        write_whole(self._state, json.dumps(state))


def _ccache_summary(statistics: Path) -> str:
    counts = Counter(statistics.read_text(errors="replace").splitlines() if statistics.exists() else [])
    hits = counts["direct_cache_hit"] + counts["preprocessed_cache_hit"]
    total = hits + counts["cache_miss"]
    return f"; ccache had {hits} of {total} files" if total else ""
