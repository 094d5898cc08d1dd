"""The errors after which every CUDA call of a process fails."""

from __future__ import annotations

from typing import NamedTuple

TOOL = "cuda"  # in a finding that CUDA itself has told
DEVICE_ASSERT = "device-side assert"


class FatalError(NamedTuple):
    kind: str  # as our reports name it
    runtime_name: str  # after cudaError
    driver_name: str  # after CUDA_ERROR_
    text: str  # as cudaGetErrorString has it
    is_vague: bool = False  # that text could as well be about the host


BY_NUMBER = {
    214: FatalError("ECC error", "ECCUncorrectable", "ECC_UNCORRECTABLE", "uncorrectable ECC error encountered"),
    220: FatalError("NVLink error", "NvlinkUncorrectable", "NVLINK_UNCORRECTABLE", "uncorrectable NVLink error"),
    226: FatalError("invalid peer access", "Contained", "CONTAINED", "Invalid access of peer GPU memory"),
    700: FatalError("illegal address", "IllegalAddress", "ILLEGAL_ADDRESS", "illegal memory access was encountered"),
    702: FatalError("launch timeout", "LaunchTimeout", "LAUNCH_TIMEOUT", "the launch timed out and was terminated"),
    710: FatalError(DEVICE_ASSERT, "Assert", "ASSERT", "device-side assert triggered"),
    714: FatalError(
        "stack overflow", "HardwareStackError", "HARDWARE_STACK_ERROR", "hardware stack error", is_vague=True
    ),
    715: FatalError(
        "illegal instruction", "IllegalInstruction", "ILLEGAL_INSTRUCTION", "an illegal instruction was encountered"
    ),
    716: FatalError(
        "misaligned address", "MisalignedAddress", "MISALIGNED_ADDRESS", "misaligned address", is_vague=True
    ),
    717: FatalError(
        "invalid address space",
        "InvalidAddressSpace",
        "INVALID_ADDRESS_SPACE",
        "operation not supported on global/shared address space",
    ),
    718: FatalError("invalid program counter", "InvalidPc", "INVALID_PC", "invalid program counter", is_vague=True),
    719: FatalError("launch failure", "LaunchFailure", "LAUNCH_FAILED", "unspecified launch failure"),
}
