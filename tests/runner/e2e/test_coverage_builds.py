"""--coverage with builds other than CMake's, and with what they leave to merge and to judge."""

from xml.etree import ElementTree

import pytest

from gpumatrix.environment.conda import toolchain

pytestmark = pytest.mark.slow
RUN = ("run", "s", "--coverage", "--runtime", "host", "--toolchain", "pinned")
LAUNCH = 'suites.s.launches = [{ name = "a", command = "{build}/a" }]\n'
MAKE = 'build.run = ["make -f rules.mk B={build}"]\n' + LAUNCH
MAIN = "int unused(void) { return 1; }\nint main(void) { return 0; }\n"
MEASURED = {"a.c": {1: 0, 2: 1}}


def lines_in(folder):
    return {
        each.get("filename"): {int(line.get("number")): int(line.get("hits")) for line in each.findall("lines/line")}
        for each in ElementTree.parse(folder / "coverage.xml").iter("class")
    }


def test_a_makefile_keeps_its_default_flags(gpumatrix, project):
    rules = "CFLAGS ?= -DSTATUS=1\nall:\n\t$(CC) $(CFLAGS) a.c -o $(B)/a\n"
    source = "#ifndef STATUS\n#define STATUS 0\n#endif\nint main(void) { return STATUS; }\n"
    result = gpumatrix(*RUN, cwd=project(MAKE, rules_mk=rules, a_c=source))
    assert result.code == 1 and lines_in(result.out / "s") == {"a.c": {4: 1}}, result


@pytest.mark.parametrize("nvcc", ["nvcc", "nvcc -ccbin $$(command -v g++)"])
def test_nvcc_compiles_as_ever_and_links_instrumented_objects(gpumatrix, project, nvcc):
    rules = (
        "all:\n\tgcc $(CFLAGS) -c a.c -o $(B)/a.o\n"
        f"\t{nvcc} -dc k.cu -o $(B)/k.o\n\t{nvcc} -lib $(B)/k.o -o $(B)/k.a\n"
        f"\t{nvcc} $(LDFLAGS) -rdc=true $(B)/a.o $(B)/k.o -o $(B)/a\n"
    )
    kernel = "__global__ void k() {}\nint host() { return 1; }\n"
    result = gpumatrix(*RUN, cwd=project(MAKE, rules_mk=rules, a_c=MAIN, k_cu=kernel))
    assert result.code == 0 and lines_in(result.out / "s") == MEASURED, result


@pytest.mark.parametrize("compiler", ["mpicc", "ccache gcc", "{bin}/gcc -O0", "ccache {bin}/gcc"])
def test_the_compiler_in_cc_is_instrumented_also_in_a_second_build(gpumatrix, project, compiler):
    chosen = compiler.format(bin=toolchain.prefix("cpp") / "bin")
    rules = "all:\n\t$(CC) -c a.c -o $(B)/a.o\n\t$(CC) $(B)/a.o -o $(B)/a\n"
    folder = project(f'{MAKE}build.env.CC = "{chosen}"', rules_mk=rules, a_c=MAIN)
    for more in ((), ("--rebuild",)):
        result = gpumatrix(*RUN, *more, cwd=folder)
        assert result.code == 0 and lines_in(result.out / "s") == MEASURED, result


def test_meson_is_instrumented(gpumatrix, project):
    manifest = 'environment.conda = ["meson"]\nbuild.run = ["meson setup {build}", "ninja -C {build} -j1"]\n' + LAUNCH
    folder = project(manifest, meson_build="project('p', 'c')\nexecutable('a', 'a.c')\n", a_c=MAIN)
    for more in ((), ("--rebuild",)):
        result = gpumatrix(*RUN, *more, cwd=folder)
        assert result.code == 0 and lines_in(result.out / "s") == MEASURED, result


@pytest.mark.parametrize("kind", ["line", "branch"])
def test_a_threshold_is_missed_where_a_build_has_no_measured_line(gpumatrix, project, kind):
    manifest = """
        build.run = ["true {build}"]
        suites.s.launches = [{ name = "a", command = "python3 a.py" }]
        suites.unbuilt = { build = false, launches = [{ name = "a", command = "python3 a.py" }] }
    """
    folder = project(manifest, a_py="a = 1\n", gcovr_cfg=f"fail-under-{kind} = 90\n")
    result = gpumatrix(*RUN, cwd=folder)
    assert result.code == 1 and f"was measured, and gcovr's fail-under-{kind} asks for 90%" in result.stderr, result
    result = gpumatrix("run", "unbuilt", *RUN[2:], cwd=folder)
    assert result.code == 0, result


def test_report_merges_a_path_that_has_two_contents(gpumatrix, project, tmp_path):
    manifest = """
        project.source = "copy"
        build.run = ["sed s/SM/{sm}/g a.in > a.c", "gcc a.c -o {build}/a"]
        suites.s = { sm = [80, 90], launches = [{ name = "a", command = "{build}/a" }] }
    """
    folder = project(manifest, a_in="int main(void) { return SM - SM; }\n")
    result = gpumatrix("run", "s-80", "s-90", *RUN[2:], cwd=folder)
    assert result.code == 0, result
    report = gpumatrix("report", result.out, "--out", tmp_path / "report")
    assert report.code == 0 and lines_in(tmp_path / "report") == {"a.c": {1: 2}}, report


def test_report_keeps_the_files_of_two_projects_apart(gpumatrix, tmp_path):
    results = []
    for name, code in (("one", "int main(void) { return 0; }\n"), ("two", "\n\nint main(void) { return 0; }\n")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "main.c").write_text(code)
        (tmp_path / name / "gpumatrix.toml").write_text(
            f'project.name = "{name}"\n'
            'build.run = ["gcc main.c -o {build}/a"]\nsuites.s.launches = [{ name = "a", command = "{build}/a" }]'
        )
        results.append(gpumatrix("run", "s", *RUN[2:], cwd=tmp_path / name).out)
    report = gpumatrix("report", *results, "--out", tmp_path / "report")
    assert report.code == 0 and lines_in(tmp_path / "report") == {"one/main.c": {1: 1}, "two/main.c": {3: 1}}, report
