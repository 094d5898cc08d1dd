"""Open MPI's command line and settings, for versions 4.1 and 5.

Our settings are defaults. Whatever the manifest or the environment (an image, or the tools on the host) chose wins.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress

from ..protocol import Job, Mpi, Placement, own_share, shares_of

_VARIABLE = re.compile(r"(?:OMPI|PRTE)_MCA_(\w+)")
_OPTION = re.compile(r"--?(?:g?o?mca|prtemca)")
# Other names of the same parameter, and the name that this module uses.
_SYNONYMS = {
    "mpi_cuda_support": "opal_cuda_support",
    "opal_common_ucx_tls": "pml_ucx_tls",
    "opal_common_ucx_devices": "pml_ucx_devices",
    "hwloc_default_binding_policy": "hwloc_base_binding_policy",
}
# A packager's file has no say in these: conda-forge ships CUDA support turned off, and launches share the cores.
_OURS_OVER_FILE = ("opal_cuda_support", "hwloc_base_binding_policy", "rmaps_base_oversubscribe")


def settings(job: Job, shared_memory: str) -> dict[str, str]:
    """The variables to put under the job's own."""
    installation = job["mpi"]
    in_file = _parameters(installation["file"])
    ruled_out = {}
    for framework in ("pml", "btl"):
        if _excludes(in_file.get(framework)):
            ruled_out[framework] = in_file.pop(framework).lstrip("^").split(",")
    of_environment = {name: value for name, value in in_file.items() if name not in _OURS_OVER_FILE}
    of_environment.update(_parameters(installation["variables"]))
    chosen = {**of_environment, **_parameters(job["env"], job["mpirun_args"])}

    ours = defaults(job["mpi_version"], shared_memory)
    if job["on_gpu"]:
        # A program that starts alone may spawn its ranks, and UCX does not reach those over loopback.
        suits_ucx = bool(job["ranks"]) or _has_a_route()
        ours = _for_gpus(ours, installation, chosen, ruled_out if suits_ucx else {"pml": ["ucx"]})
    if shares_of(job):
        ours = _for_nodes(ours, job["placement"], job["mpi_version"])
    if _selects(of_environment.get("btl")):
        ours.pop("OMPI_MCA_pml", None)  # `btl = self` relies on Open MPI choosing UCX
    for framework, components in ruled_out.items():
        ours = _without(ours, f"OMPI_MCA_{framework}", components)
    return _give_way(ours, chosen)


def defaults(version: str, shared_memory: str) -> dict[str, str]:
    """Our defaults, as variables: programs that spawn workers or call mpirun themselves never see our flags."""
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


def command(ranks: int, arguments: list[str], program: list[str], variables: dict[str, str] | None = None) -> list[str]:
    """The command line of mpirun. `variables` are those that others have set, whose binding a flag would override."""
    given = {argument.lstrip("-").split("=")[0] for argument in arguments}
    binding = _parameters(variables or {}, arguments).get("hwloc_base_binding_policy", "none")
    flags = []
    if "oversubscribe" not in given:
        flags += ["--oversubscribe"]
    if "bind-to" not in given and binding == "none":
        flags += ["--bind-to", "none"]
    if "allow-run-as-root" not in given and os.geteuid() == 0:
        flags += ["--allow-run-as-root"]
    return ["mpirun", "-n", str(ranks), *flags, *arguments, *program]


def requires_ucx(variables: dict[str, str]) -> bool:
    """Whether the variables leave Open MPI no other way than UCX."""
    return _parameters(variables).get("pml") == "ucx"


def _for_gpus(
    settings: dict[str, str], installation: Mpi, chosen: dict[str, str], ruled_out: dict[str, list[str]]
) -> dict[str, str]:
    """Lets MPI take device buffers, and move them from GPU to GPU."""
    settings = dict(settings)
    has_ucx = "pml/ucx" in installation["components"] and {"ucx", "ob1"}.isdisjoint(ruled_out.get("pml", ()))
    if installation["cuda"]:
        settings["OMPI_MCA_opal_cuda_support"] = "1"  # fatal where Open MPI was built without
    if not installation["components"]:
        # Nothing is known of this Open MPI, so any choice of ours could take its path away.
        del settings["OMPI_MCA_pml"], settings["OMPI_MCA_btl"]
    elif has_ucx and "pml" not in chosen and not _selects(chosen.get("btl")):
        # Open MPI takes UCX if that can reach GPU memory, with or without InfiniBand, and otherwise ob1.
        # It cannot read a list of these two, so the only other one is ruled out.
        settings.update(OMPI_MCA_pml="^cm", OMPI_MCA_pml_ucx_tls="cuda_copy", OMPI_MCA_pml_ucx_devices="any")
    elif "btl/smcuda" in installation["components"] and not _asks_for_ucx(chosen):
        # The second choice, because it uses CUDA IPC only in programs that start CUDA before MPI.
        settings["OMPI_MCA_btl"] += ",smcuda"
    return settings


def _has_a_route() -> bool:
    """Whether some interface besides loopback is up, with an address."""
    with suppress(OSError), open("/proc/net/route") as table:
        return any(line.split()[0] != "lo" for line in list(table)[1:])
    return True


def _for_nodes(settings: dict[str, str], placement: Placement, version: str) -> dict[str, str]:
    """Open MPI would also try interfaces such as Docker's bridge, which has the same address on every node."""
    settings = {**settings, "OMPI_MCA_btl_tcp_if_include": own_share(placement)["interface"]}
    of_daemons = "OMPI_MCA_oob_tcp_if_include" if version.startswith(("3.", "4.")) else "PRTE_MCA_prte_if_include"
    settings[of_daemons] = ",".join(dict.fromkeys(share["interface"] for share in placement["shares"]))
    if placement["has_fabric"]:  # Open MPI knows best how to use that, be it through UCX or libfabric
        for name in ("btl", "pml", "pml_ucx_tls", "pml_ucx_devices"):
            settings.pop(f"OMPI_MCA_{name}", None)
    return settings


def _give_way(settings: dict[str, str], chosen: dict[str, str]) -> dict[str, str]:
    settings = dict(settings)
    for variable in ("OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include", "PRTE_MCA_prte_if_include"):
        if _parameter(variable.replace("include", "exclude")) in chosen:
            settings.pop(variable, None)
    if _asks_for_ucx(chosen):
        # Otherwise Open MPI refuses UCX on a host without InfiniBand.
        settings.update(OMPI_MCA_pml_ucx_tls="any", OMPI_MCA_pml_ucx_devices="any")
    return {variable: value for variable, value in settings.items() if _parameter(variable) not in chosen}


def _without(settings: dict[str, str], variable: str, components: list[str]) -> dict[str, str]:
    others = {name: value for name, value in settings.items() if name != variable}
    left = [each for each in settings.get(variable, "").split(",") if each and each not in components]
    return {**others, variable: ",".join(left)} if left else others


def _parameters(variables: dict[str, str], arguments: list[str] | None = None) -> dict[str, str]:
    """The MCA parameters that the variables and mpirun's arguments set."""
    given = dict(variables)
    words = arguments or []
    for option, name, value in zip(words, words[1:], [*words[2:], ""]):
        if _OPTION.fullmatch(option):
            given[f"OMPI_MCA_{name}"] = value
        elif option == "-x" and "=" in name:
            variable, _, setting = name.partition("=")
            given[variable] = setting
    return {parameter: value for variable, value in given.items() if (parameter := _parameter(variable))}


def _parameter(variable: str) -> str | None:
    found = _VARIABLE.fullmatch(variable)
    return _SYNONYMS.get(found[1], found[1]) if found else None


def _asks_for_ucx(chosen: dict[str, str]) -> bool:
    return _selects(chosen.get("pml")) and "ucx" in chosen["pml"].split(",")


def _selects(components: str | None) -> bool:
    return bool(components) and not _excludes(components)


def _excludes(components: str | None) -> bool:
    return components is not None and components.startswith("^")
