"""A copy of the miniature TensorRT-LLM checkout, with its models and its wheel."""

import shutil
import zipfile

from harness import FIXTURES, git, made_up_gpus

from gpumatrix.store import paths

WEIGHTS = ["gpt2/pytorch_model.bin", "datasets/cimec/lambada/rows", "llama-3.2-models/Llama-3.2-1B/weights"]
LISTS = "tests/integration/test_lists"
H100 = "NVIDIA H100 80GB HBM3"


class Miniature:
    def __init__(self, gpumatrix, folder, options, env):
        self.gpumatrix, self.options, self.env = gpumatrix, options, env
        self._seen = set()
        self.source, self.models = folder / "TensorRT-LLM", folder / "models"
        shutil.copytree(FIXTURES / "miniature_checkout", self.source, ignore=shutil.ignore_patterns("__pycache__"))
        git(self.source, "init", "--initial-branch=main")
        self.commit()
        for name in [*WEIGHTS, "t5-small/weights"]:
            (self.models / name).parent.mkdir(parents=True)
            (self.models / name).write_text(name)
        (self.source / "tensorrt_llm/owner").write_text(str(self.source))  # It marks this checkout's copies.

    def commit(self):
        git(self.source, "add", "--all")
        git(self.source, "commit", "--allow-empty", "--message", "A commit")

    def run(self, *arguments, gpus=4, model=H100, sm=90, command="run"):
        """With `gpus=None` it sees the host's real GPUs."""
        folders = ["--source", self.source, "--models", self.models]
        host = None if gpus is None else made_up_gpus(gpus, sm, name=model)
        return self.gpumatrix(command, *arguments, *folders, *self.options, env=self.env, gpus=host)

    def become_layout_c(self):
        (self.source / "cpp/tests/unit_tests/multi_gpu").mkdir(parents=True)
        (self.source / "cpp/tests/unit_tests/multi_gpu/README").write_text("It makes this layout C.")

    def use_upstreams_plugins(self):
        (self.source / "requirements-dev.txt").write_text("-r requirements-plugins.txt\n")
        settings = "threadleak = True\nthreadleak_exclude = Thread-\\d+ \\(_manager_spawn\\)\nenv = D:MINIATURE=1\n"
        for folder, options in (("unittest", "--durations=0"), ("integration/defs", "--durations=0 --unused-fixtures")):
            with (self.source / "tests" / folder / "pytest.ini").open("a") as file:
                file.write(f"{settings}addopts = {options}\n")

    def wheel(self, mark="wheel", version="0.20.0rc3"):
        """Its Python and its binary both say `mark`."""
        path = self.source.parent / f"{mark} {{out}}" / f"tensorrt_llm-{version}-py3-none-any.whl"
        info = f"tensorrt_llm-{version}.dist-info"
        files = {
            "tensorrt_llm/__init__.py": f"RESOURCES = MADE_BY = {mark!r}\n",
            "tensorrt_llm/version.py": f'__version__ = "{version}"\n',
            "tensorrt_llm/bindings.so": mark,
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: tensorrt_llm\nVersion: {version}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
        path.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(path, "w") as archive:
            for name, text in files.items():
                archive.writestr(name, text)
        return path

    def copies(self):
        marks = paths.cache().glob("trees/tensorrt-llm-*/source/tensorrt_llm/owner")
        return sorted(mark.parents[1] for mark in marks if mark.read_text() == str(self.source))

    def calls(self):
        """The checkout's scripts that ran since the last look."""
        logs = {log.name: log for copy in self.copies() for log in copy.glob("call-*.log")}
        new = sorted(logs.keys() - self._seen)
        self._seen.update(new)
        return [logs[name].read_text().strip() for name in new]

    def remove_trees(self):
        for copy in self.copies():
            shutil.rmtree(copy.parent)
            copy.parent.with_name(f"{copy.parent.name}.lock").unlink(missing_ok=True)
