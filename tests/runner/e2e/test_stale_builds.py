"""A warm run agrees with a fresh clone, and gets there without compiling what it need not."""

import shutil

import pytest
from harness import git

from gpumatrix.store.sources import files_in

NINJA = '["cmake -S {source} -B {build} -G Ninja", "cmake --build {build}"]'
START = "cmake_minimum_required(VERSION 3.24)\nproject(p CXX)\n"
MAIN = '#include "status.h"\nint main() { return STATUS; }\n'
HEADERS = START + "include_directories(first second)\nadd_executable(answer main.cpp other.cpp)\n"
OPTION = """
include(defaults.txt)
add_executable(answer main.cpp other.cpp)
set_source_files_properties(main.cpp PROPERTIES COMPILE_DEFINITIONS STATUS=$<BOOL:${RED}>)
"""


def manifest(run=NINJA, source="read-only", program="{build}/answer"):
    launches = f'suites.s.launches = {{ name = "a", command = "{program}" }}'
    return f'project.source = "{source}"\nbuild.run = {run}\n{launches}\n'


IN_A_COPY = manifest('["cmake -B out -G Ninja", "cmake --build out"]', "copy", "out/answer")
WITH_MAKE = manifest(NINJA.replace(" -G Ninja", ""))
KINDS = [
    pytest.param(manifest(), id="ninja"),
    pytest.param(IN_A_COPY, id="copy"),
    pytest.param(WITH_MAKE, id="make", marks=pytest.mark.slow),
]


def write(folder, files):
    """None removes a file."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            (folder / name).unlink()
        else:
            (folder / name).write_text(text)


@pytest.fixture
def after(gpumatrix, tmp_path):
    """Writes files and runs. Gives the exit code and the files that were compiled."""

    def run(files, *options, folder=tmp_path / "project"):
        write(folder, files)
        result = gpumatrix("run", "s", "--runtime", "host", "--toolchain", "pinned", *options, cwd=folder)
        log = result.out / "s/build.log"
        lines = log.read_text().splitlines() if log.exists() else []
        print(result, *lines, sep="\n")
        return result.code, sorted(line.rpartition("/")[2].split(".")[0] for line in lines if "Building C" in line)

    return run


def test_a_source_folder_with_an_old_cmake_cache_is_watched_and_a_build_folder_is_not(after):
    old = {"CMakeCache.txt": "", "CMakeFiles/x.o": ""}
    files = {f"{folder}/{name}": text for folder in ("lib", "build") for name, text in old.items()}
    files |= {"lib/CMakeLists.txt": "", "lib/main.cpp": "int main() {}", "gpumatrix.toml": manifest()}
    assert after(files | {"CMakeLists.txt": START + "add_executable(answer lib/main.cpp)"}) == (0, ["main"])
    assert after({"build/config.h": "", "lib/CMakeFiles/x.o": "new"}) == (0, [])
    assert after({"lib/main.cpp": "int main() { return 1; }"}) == (1, ["main"])


MARKS = {
    "cmake": {"CMakeCache.txt": "", "CMakeFiles/id.cpp": ""},
    "venv": {"pyvenv.cfg": "", "bin/python": ""},
    "conda": {"conda-meta/history": "", "bin/python": ""},
    "cache": {"CACHEDIR.TAG": "Signature: 8a477f597d28d172789f06886806bc55"},
}


@pytest.mark.parametrize("marks", MARKS.values(), ids=MARKS)
def test_what_counts_as_source_in_a_folder_that_a_tool_has_marked(tmp_path, marks):
    for folder in ("output", "project", "code", "tracked", "ignored"):
        write(tmp_path / folder, marks | {"deep/a.h": ""})
    write(tmp_path / "stray", {next(iter(marks)): "", "deep/a.h": ""})
    write(tmp_path, {"project/CMakeLists.txt": "", "code/a.cpp": "", "node_modules/deep/a.h": ""})

    def watched():
        return {path.split("/")[-3] for path in files_in([tmp_path]) if path.endswith("/deep/a.h")}

    assert watched() == {"project", "code", "stray"}
    write(tmp_path, {".gitignore": "/ignored\n/output/*\n", "ignored/version.cpp": "", "output/.gitkeep": ""})
    git(tmp_path, "init", "-q")
    git(tmp_path, "add", "--force", "tracked/deep", "node_modules", "output/.gitkeep")
    assert watched() == {"project", "code", "stray", "tracked", "node_modules"}


@pytest.mark.parametrize("toml", KINDS)
def test_a_changed_default_takes_effect_and_recompiles_only_what_it_concerns(after, toml):
    files = {"gpumatrix.toml": toml, "main.cpp": "int main() { return STATUS; }", "other.cpp": ""}
    files |= {"CMakeLists.txt": START + OPTION, "defaults.txt": 'option(RED "" OFF)'}
    assert after(files) == (0, ["main", "other"])
    concerned = ["main", "other"] if toml == WITH_MAKE else ["main"]  # make has one file of flags for a target
    assert after({"defaults.txt": 'option(RED "" ON)'}) == (1, concerned)
    assert after({"CMakeLists.txt": START + 'set(RED OFF CACHE BOOL "")' + OPTION}) == (0, concerned)


@pytest.mark.slow
def test_a_mistake_in_a_cmake_file_costs_no_objects(after):
    files = {"gpumatrix.toml": manifest(), "CMakeLists.txt": HEADERS, "main.cpp": "int main() {}", "other.cpp": ""}
    assert after(files)[0] == 0
    assert [after({"CMakeLists.txt": HEADERS + end}) for end in ("mistake(", "")] == [(4, []), (0, [])]


@pytest.mark.slow
def test_commands_that_configure_only_a_new_tree_see_a_changed_default_and_a_globbed_file(after):
    run = NINJA.replace("cmake -S", "test -d {build}/CMakeFiles || cmake -S")
    lists = START + 'option(RED "" OFF)\nfile(GLOB all *.cpp)\nadd_executable(answer ${all})\n'
    lists += "target_compile_definitions(answer PRIVATE STATUS=$<BOOL:${RED}>)\n"
    files = {"gpumatrix.toml": manifest(run), "CMakeLists.txt": lists, "main.cpp": "int main() { return STATUS; }"}
    assert after(files)[0] == 0
    assert after({"CMakeLists.txt": lists.replace("OFF", "ON")})[0] == 1
    assert after({"new.cpp": 'extern "C" void _exit(int);\nint early = (_exit(0), 0);\n'})[0] == 0


@pytest.mark.parametrize("toml", KINDS)
def test_a_header_that_shadows_another_is_seen_when_it_comes_and_when_it_goes(after, toml):
    files = {"gpumatrix.toml": toml, "CMakeLists.txt": HEADERS, "main.cpp": MAIN, "other.cpp": "", "first/keep": ""}
    assert after(files | {"second/status.h": "#define STATUS 0\n"})[0] == 0
    assert after({"first/status.h": "#define STATUS 1\n"})[0] == 1
    assert after({"first/status.h": None, "first/renamed.h": "#define STATUS 1\n"})[0] == 0


def test_a_clone_that_shares_the_ccache_sees_its_own_shadowing_header(after, tmp_path):
    files = {"gpumatrix.toml": manifest(), "CMakeLists.txt": HEADERS, "main.cpp": MAIN, "other.cpp": ""}
    assert after(files | {"first/keep": "", "second/status.h": "#define STATUS 0\n"})[0] == 0
    clone = shutil.copytree(tmp_path / "project", tmp_path / "clone")
    assert after({"first/status.h": "#define STATUS 1\n"}, folder=clone)[0] == 1


@pytest.mark.slow
def test_has_include_is_asked_again_but_an_ordinary_new_header_costs_nothing(after):
    main = '#if __has_include("red.h")\nint main() { return 1; }\n#else\nint main() {}\n#endif\n'
    files = {"gpumatrix.toml": manifest(), "CMakeLists.txt": HEADERS, "main.cpp": main, "other.cpp": ""}
    assert after(files)[0] == 0
    assert after({"first/new.h": "", "other.cpp": '#include "new.h"\n'}) == (0, ["other"])
    assert after({"second/red.h": ""})[0] == 1
    assert after({"second/red.h": None})[0] == 0


@pytest.mark.slow
def test_ccache_sees_an_edit_to_the_hosts_side_of_a_cuda_file(after, tmp_path):
    run = '["ccache nvcc -c {source}/main.cu -o {build}/main.o", "nvcc {build}/main.o -o {build}/answer"]'
    code = "#ifndef __CUDA_ARCH__\nint main() { return 0; }\n#endif\n"
    assert after({"gpumatrix.toml": manifest(run), "main.cu": code})[0] == 0
    assert after({"main.cu": code.replace("0", "1")})[0] == 1
