"""Open MPI's command line and settings, for versions 4.1 and 5."""

from __future__ import annotations

import os


def defaults(version: str, shared_memory: str) -> dict[str, str]:
    """As variables, because programs that spawn workers or call mpirun themselves never see our flags."""
    shm = "vader" if version.startswith(("3.", "4.")) else "sm"
    settings = {
        # Probing for fabrics costs more than a second, and one host needs none. Spawning needs tcp.
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": f"self,{shm},tcp",
        "OMPI_MCA_btl_tcp_if_include": "lo",
        f"OMPI_MCA_btl_{shm}_backing_directory": shared_memory,
        "OMPI_MCA_mpi_yield_when_idle": "1",
    }
    if shm == "vader":
        settings.update(OMPI_MCA_rmaps_base_oversubscribe="1", OMPI_MCA_hwloc_base_binding_policy="none")
    else:
        settings.update(
            PRTE_MCA_rmaps_default_mapping_policy=":oversubscribe", PRTE_MCA_hwloc_default_binding_policy="none"
        )
    if os.geteuid() == 0:
        for prefix in ("OMPI", "PRTE"):
            settings.update({f"{prefix}_ALLOW_RUN_AS_ROOT": "1", f"{prefix}_ALLOW_RUN_AS_ROOT_CONFIRM": "1"})
    return settings


def adapt(settings: dict[str, str], chosen: dict[str, str], arguments: list[str]) -> dict[str, str]:
    """Our defaults, less those that clash with what the manifest chose."""
    words = " ".join([*(f"{name}={value}" for name, value in chosen.items()), *arguments])
    settings = dict(settings)
    if "btl_tcp_if_exclude" in words:
        del settings["OMPI_MCA_btl_tcp_if_include"]
    if "pml=ucx" in words or "pml ucx" in words:
        # Otherwise Open MPI refuses UCX on a host without InfiniBand.
        settings.update(OMPI_MCA_pml_ucx_tls="any", OMPI_MCA_pml_ucx_devices="any")
    for name in (*arguments, *(name[len("OMPI_MCA_") :] for name in chosen)):
        settings.pop(f"OMPI_MCA_{name}", None)
    return settings


def command(ranks: int, arguments: list[str], program: list[str]) -> list[str]:
    flags = [["--oversubscribe"], ["--bind-to", "none"], *([["--allow-run-as-root"]] if os.geteuid() == 0 else [])]
    given = {argument.lstrip("-").split("=")[0] for argument in arguments}
    ours = [word for flag in flags if flag[0].lstrip("-") not in given for word in flag]
    return ["mpirun", "-n", str(ranks), *ours, *arguments, *program]
