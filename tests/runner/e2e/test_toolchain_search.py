"""The built-in toolchain finds what its compilers can use, and activates the user's conda packages."""

import json
import subprocess

import pytest
from harness import OWN_IMAGE

from gpumatrix.environment.conda import toolchain

pytestmark = pytest.mark.slow
# Packages of the system, in a view of /usr that only this command has.
SYSTEM = """
mount -t overlay overlay -o lowerdir="$0":/usr /usr
exec "$@"
"""
FILES = {
    "include/leak.h": "",
    "include/leak/deep/deep.h": "",
    "lib/libleak.so": "",
    "lib/cmake/Leak/LeakConfig.cmake": "",
    "lib/pkgconfig/leak.pc": "Name: leak\nDescription: leak\nVersion: 1\n",
    "lib/libnvidia-ml.so": "",
    "local/include/local.h": "",
    "local/lib/own/include/own.h": "",
}
SEARCHES = """
cmake_minimum_required(VERSION 3.20)
project(a C)
set(DEFAULT_PLACE /usr CACHE PATH "")
find_path(header leak.h)
find_path(hinted leak.h PATHS /usr/include)
find_path(deep deep.h PATHS /usr/include PATH_SUFFIXES leak/deep)
find_library(library leak PATHS /usr/lib /lib)
find_package(Leak QUIET)
set(package ${Leak_FOUND})
find_package(PkgConfig REQUIRED)
pkg_check_modules(PC QUIET leak)
set(pc ${PC_FOUND})
find_path(local local.h)
find_path(own own.h PATHS ${OWN} $ENV{OWN_ROOT} PATH_SUFFIXES include)
find_library(bfd bfd)
find_library(driver nvidia-ml)
find_library(maths m)
find_package(ZLIB)
find_program(shell sh)
foreach(name header hinted deep library package pc local own bfd driver maths ZLIB_FOUND shell)
  if(${name})
    message("found ${name}")
  endif()
endforeach()
"""
ALWAYS = {"driver", "maths", "ZLIB_FOUND", "shell"}
OF_USR = {"header", "hinted", "deep", "library", "package"}


@pytest.mark.parametrize(
    ("options", "env", "found"),
    [
        ([], {}, set()),
        (["-DCMAKE_PREFIX_PATH=/usr/"], {}, OF_USR | {"pc", "local"}),  # CMake then takes /usr/bin/cc too
        (["-DCMAKE_INCLUDE_PATH=/usr/include/"], {}, {"header", "hinted", "deep"}),
        ([], {"CMAKE_PREFIX_PATH": "/none:/usr/local"}, {"local"}),
        (["-DOWN=/usr/local/lib/own"], {}, {"own"}),
        ([], {"OWN_ROOT": "/usr/local/lib/own"}, {"own"}),
        ([], {"PKG_CONFIG_PATH": "/usr/lib/pkgconfig"}, {"pc"}),
        (["-DCMAKE_C_COMPILER=/usr/bin/cc", "-DCMAKE_C_COMPILER_FORCED=1"], {}, OF_USR | {"pc", "local"}),
        (["-DCMAKE_C_COMPILER_FORCED=1"], {"CC": "/usr/bin/cc", "PKG_CONFIG_LIBDIR": "/none"}, OF_USR | {"local"}),
        (["-DCMAKE_C_COMPILER_FORCED=1"], {"CC": "/usr/bin/cc"}, OF_USR | {"pc", "local"}),
    ],
)
def test_cmake_finds_of_the_system_only_the_driver_and_what_is_named(tmp_path, options, env, found):
    for name, text in FILES.items():
        (tmp_path / "usr" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "usr" / name).write_text(text)
    (tmp_path / "usr/bin").mkdir()
    (tmp_path / "usr/bin/cc").write_text('#!/bin/sh\nexec gcc "$@"\n')
    (tmp_path / "usr/bin/cc").chmod(0o755)
    (tmp_path / "CMakeLists.txt").write_text(SEARCHES)
    inside = ["unshare", "--mount", "sh", "-ec", SYSTEM, tmp_path / "usr"]
    if subprocess.call([*inside, "true"]):
        pytest.skip("needs root, to mount an overlay")
    toolchain.install_on_host("cpp")
    env = {"PATH": f"{toolchain.address(toolchain.prefix('cpp'))}/bin:/usr/bin:/bin", **env}
    for arguments in (["-G", "Ninja", *options], []):  # the second run has the cache of the first
        command = [*inside, "cmake", "-S", tmp_path, "-B", tmp_path / "build", *arguments]
        said = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr
        assert {line.removeprefix("found ") for line in said.splitlines()} == ALWAYS | found


def test_an_image_keeps_usr_local_and_a_missing_package_gets_its_remedy(gpumatrix, project, project_images):
    dockerfile = """
        ARG GPUMATRIX_IMAGE
        FROM ${GPUMATRIX_IMAGE}
        RUN mkdir -p /usr/local/include /usr/lib/cmake/Leak \\
          && touch /usr/local/include/local.h /usr/lib/cmake/Leak/LeakConfig.cmake
    """
    cmake = """
        cmake_minimum_required(VERSION 3.20)
        project(a NONE)
        find_path(local local.h REQUIRED)
        find_package(Leak REQUIRED)
    """
    manifest = 'build.run = ["cmake -S {source} -B {build}"]\nsuites.s.launches = [{ name = "a", command = "true" }]'
    result = gpumatrix("run", "s", "-C", project(OWN_IMAGE + manifest, image_txt=dockerfile, CMakeLists_txt=cmake))
    assert result.code == 4, result
    assert "FindLeak.cmake" in result.stderr and "add the missing one to environment.conda" in result.stderr


def test_activation_reaches_the_build_the_steps_and_the_ranks(gpumatrix, project, runtime):
    manifest = """
        environment.conda = ["udunits2"]
        build.run = ['test -f "$UDUNITS2_XML_PATH" && test -z "$CC$CFLAGS$LDFLAGS$NVCC_PREPEND_FLAGS"']
        prepare.p.run = 'test -f "$UDUNITS2_XML_PATH"'
        [suites.s]
        launches = [
          { name = "a", command = 'test -f "$UDUNITS2_XML_PATH"', ranks = 2, needs = ["p"] },
          { name = "b", command = 'test "$UDUNITS2_XML_PATH" = own', env = { UDUNITS2_XML_PATH = "own" } },
        ]
    """
    for _ in range(2):  # the second run remembers the variables
        result = gpumatrix("run", "s", "-C", project(manifest), "--runtime", runtime)
        assert result.code == 0, result


def test_a_lock_from_before_git_was_pinned_gets_todays_toolchain(gpumatrix, project):
    folder = project('environment.cuda = 13\nsuites.s.launches = [{ name = "a", command = "command -v git" }]')
    assert gpumatrix("lock", "-C", folder).code == 0
    lock = json.loads((folder / "gpumatrix.lock").read_text())
    pins = lock["environments"][0]["pins"]
    pins["conda"] = [pin for pin in pins["conda"] if not pin.startswith(("git=", "pcre2=", "perl=", "pkg-config="))]
    (folder / "gpumatrix.lock").write_text(json.dumps(lock))
    result = gpumatrix("run", "s", "-C", folder, "--runtime", "host")
    assert result.code == 0, result
    assert toolchain.prefix("cpp").name in (result.out / "s/a/rank-0.log").read_text()
