"""The readers of the GPU's tools, on what the real ones have printed."""

import pytest
from harness import FIXTURES

from gpumatrix.frameworks import FRAMEWORKS
from gpumatrix.runtime.plain_job import plain_job
from gpumatrix.supervisor.frameworks import LISTENERS
from gpumatrix.supervisor.hangs import kernels
from gpumatrix.supervisor.protocol import SANITIZER_SLOWDOWNS
from gpumatrix.supervisor.sanitizers import SANITIZERS
from gpumatrix.supervisor.sanitizers.cuda_errors import BY_NUMBER
from gpumatrix.supervisor.sanitizers.findings import Findings
from gpumatrix.supervisor.shell import before_its_program
from gpumatrix.verdict.attempt.gpu_errors import fatal_error_in
from gpumatrix.verdict.blame.tool_findings import finding_of

JOB = {**plain_job("log"), "user_code": {"folders": ["/src", "/build"], "tree": "/trees/a"}}
TESTS = [
    *("Illegal.Address", "DeviceAssert.Fires", "Quiet.Overrun", "Quiet.Race", "Quiet.Uninitialised", "Quiet.WrongMask"),
    *("Misaligned.Load", "Exits.AtTheError", "Late.LeavesItsFault", "Quiet.UncheckedCall", "Healthy.First"),
    *("test_collectives.py::test_index_out_of_range", "test_collectives.py::test_healthy"),
]


def recorded(name):
    return (FIXTURES / f"data/recorded/{name}.txt").read_text()


class Supervisor:
    """One that lags: it has heard of every test, and none runs any more."""

    def __init__(self, framework):
        self.listener, self.started, self.events = LISTENERS[framework], {t: n for n, t in enumerate(TESTS)}, []

    def running(self, rank):
        return []

    def send(self, event):
        self.events.append(event)


def events_of(name, by_line=False):
    supervisor = Supervisor("pytest" if name in ("memcheck-torch", "memcheck-nccl") else "gtest")
    findings = Findings(JOB, 1, SANITIZERS.get(name.partition("-")[0]), supervisor, supervisor)
    data = recorded(name).encode()
    for piece in data.splitlines(keepends=True) if by_line else [data]:
        findings.feed(piece)
    findings.close()
    return supervisor.events


WRITE, PAGES = "invalid __global__ write", "kernel cache::fillPages (more.cu:33)"
ASSERT = ("DeviceAssert.Fires", "device-side assert")
TORCH = ("test_collectives.py::test_index_out_of_range", "device-side assert")
FOUND = {
    "memcheck-illegal": [("Illegal.Address", WRITE, "kernel scatterBlocks (faults.cu:29)", "/src/faults.cu", 29)],
    "memcheck-overrun": [("Quiet.Overrun", WRITE, "kernel scatterBlocks (faults.cu:29)", "/src/faults.cu", 29)],
    "racecheck": [("Quiet.Race", "race", "kernel reverseTile (faults.cu:41)", "/src/faults.cu", 41)],
    "initcheck": [
        (
            "Quiet.Uninitialised",
            "read of uninitialised memory",
            "kernel cache::copyWords (more.cu:40)",
            "/src/more.cu",
            40,
        )
    ],
    "synccheck": [("Quiet.WrongMask", "barrier error", "kernel cache::halfWarp (more.cu:43)", "/src/more.cu", 43)],
    "memcheck-several": [
        ("Misaligned.Load", "invalid __global__ read", "kernel cache::copyWords (more.cu:40)", "/src/more.cu", 40),
        ("Exits.AtTheError", WRITE, PAGES, "/src/more.cu", 33),
        ("Late.LeavesItsFault", WRITE, PAGES, "/src/more.cu", 33),
        (
            *("Quiet.UncheckedCall", "cudaErrorInvalidValue"),
            *("Quiet_UncheckedCall_Test::TestBody (more.cu:84)", "/src/more.cu", 84),
        ),
    ],
    "device-assert": [(*ASSERT, "kernel checkLengths (faults.cu:31)", "/src/faults.cu", 31)],
    "memcheck-assert": [
        (*ASSERT, "kernel checkLengths (faults.cu:31)", "/src/faults.cu", 31),
        (*ASSERT, "a kernel", "/src/faults.cu", 31),
    ],
    "memcheck-torch": [
        (*TORCH, "a kernel (IndexKernel.cu:111)", "/pytorch/aten/src/ATen/native/cuda/IndexKernel.cu", 111),
        (*TORCH, "a kernel", "/src/test_collectives.py", 27),
    ],
    "memcheck-ucx": [],
    "memcheck-nccl": [],
}


@pytest.mark.parametrize("by_line", [False, True])
@pytest.mark.parametrize("name", FOUND)
def test_findings(name, by_line):
    findings = [(event["test"], finding_of(event)) for event in events_of(name, by_line)]
    assert [(test, each.kind, each.frames[0], each.file, each.line) for test, each in findings] == FOUND[name]
    assert FOUND[name] or "Program hit" in recorded(name)  # there was noise to leave out


def test_a_rank_that_gave_the_tool_nothing_to_check_is_noted():
    assert [event["text"] for event in events_of("memcheck-idle")] == [
        "memcheck had nothing to check on rank 1, which did not use the GPU"
    ]


@pytest.mark.parametrize(
    ("name", "running"),
    [
        ("attach-spin", [("waitForPeerFlag()", "/src/faults.cu", 35)]),
        ("attach-allreduce", [("ncclDevKernel_AllReduce_Sum_f32_RING_LL()", None, None)]),
        ("attach-idle", []),
    ],
)
def test_the_kernels_of_a_hung_rank(name, running):
    assert kernels.kernels_in(recorded(name), JOB) == running


def equality(left, right):
    return "Expected equality of these values:" + "".join(
        f"\n  {code}" + (f"\n    Which is: {value}" if value else "")
        for code, _, value in (left.partition("="), right.partition("="))
    )


@pytest.mark.parametrize(
    ("framework", "text", "kind"),
    [
        ("gtest", equality("cudaDeviceSynchronize()=700", "cudaSuccess=0"), "illegal address"),
        ("gtest", equality("cudaSuccess=0", "status=710"), "device-side assert"),
        ("gtest", equality("0", "cuCtxSynchronize()=716"), "misaligned address"),
        ("gtest", equality("result=719", "CUDA_SUCCESS=0"), "launch failure"),
        ("gtest", equality("a=1", "b=2") + "\nan illegal memory access was encountered", "illegal address"),
        ("gtest", "Value of: sync()\nExpected: is equal to cudaSuccess\n  Actual: 700", "illegal address"),
        (
            "gtest",
            'C++ exception with description "CUDA runtime error in f(): misaligned address"',
            "misaligned address",
        ),
        ("gtest", "Failed\ncudaErrorIllegalInstruction", "illegal instruction"),
        ("command", "kernel.cu:12: CUDA error 700", "illegal address"),
        ("command", "CUDA error at a.cu:3 code=700(cudaErrorIllegalAddress)", "illegal address"),
        ("pytest", "RuntimeError: CUDA error: device-side assert triggered", "device-side assert"),
        ("pytest", "CUDADriverError: CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access", "illegal address"),
        ("pytest", "assert <cudaError_t.cudaErrorAssert: 710> == <cudaError_t.cudaSuccess: 0>", "device-side assert"),
        ("command", "GPUassert: misaligned address kernel.cu 12", "misaligned address"),
        ("command", "cudaDeviceSynchronize() failed with error 700", "illegal address"),
        ("command", "Check failed: err == cudaSuccess (700 vs. 0)", "illegal address"),
        ("pytest", "assert 700 == 0\n +  where 700 = cudaDeviceSynchronize()", "illegal address"),
        ("command", "CUDA result: 700, CPU result: 701", None),
        ("command", "cuda error: 715.3 exceeds tolerance", None),
        ("command", "cuda_utils.cpp:1:5: runtime error: load of misaligned address 0x1", None),
        ("pytest", "assert 'x' == 'cudaErrorIllegalAddress'", None),
        ("gtest", equality("count=700", "0"), None),
        ("gtest", equality("cudaBlockCount()=699", "700"), None),
        ("gtest", equality("cudaBlockCount()=700", "701"), None),
        ("gtest", equality("cudaMalloc(&p, n)=2", "cudaSuccess=0"), None),
        ("gtest", equality("cudaDeviceSynchronize()=0", "cudaErrorIllegalAddress=700"), None),
        ("gtest", "Expected: (cudaTimer()) < (700), actual: 710 vs 700", None),
        ("gtest", "runtime error: load of misaligned address 0x1", None),
        ("pytest", "assert 700 == 710", None),
        ("pytest", "assert 'an illegal memory access was encountered' in ''", None),
        (
            "pytest",
            "CUDA error: out of memory\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
            None,
        ),
    ],
)
def test_errors_that_ruin_a_context(framework, text, kind):
    assert fatal_error_in(text, FRAMEWORKS[framework]) == kind


@pytest.mark.parametrize("error", BY_NUMBER.values(), ids=lambda error: error.kind)
def test_an_errors_bare_text_is_recognised_unless_it_could_be_about_the_host(error):
    assert fatal_error_in(error.text, FRAMEWORKS["gtest"]) == (None if error.is_vague else error.kind)


@pytest.mark.parametrize(
    ("command", "assignments"),
    [
        ("./tests --flag 'a; b' > log 2>&1", ""),
        ('A=1 B="x y" ./tests', 'A=1 B="x y" '),
        ("cd build && ./tests", None),
        ("./tests | tee log", None),
        ("./first\n./second", None),
        ("A=1", None),
        ("exit 3", None),
    ],
)
def test_a_command_that_is_one_program(command, assignments):
    assert before_its_program(command) == assignments


def test_the_manifest_offers_exactly_the_sanitizers_that_exist():
    assert list(SANITIZER_SLOWDOWNS) == list(SANITIZERS)
