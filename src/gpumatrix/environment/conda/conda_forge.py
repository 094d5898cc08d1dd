"""Reaches conda-forge through rattler. A run imports this only in a worker, since rattler is slow to load."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import rattler
from rattler.exceptions import SolverError

from gpumatrix.environment import variables
from gpumatrix.errors import BuildFailed, GpumatrixError
from gpumatrix.store.locks import using
from gpumatrix.store.paths import cache
from gpumatrix.store.pins import this_platform

CondaPackage = rattler.RepoDataRecord
# Nothing may depend on this machine: the image must come out the same everywhere.
_SYSTEM = {"__unix": "0", "__linux": "5.14", "__glibc": "2.34"}
_DRIVER = {"__cuda": "13.99"}


class CondaForge:
    def __init__(self, folder: Path) -> None:
        config = rattler.Config.load_from_default_locations("rattler").merge(
            rattler.Config.from_toml('tls-root-certs = "system"')
        )
        mirror = os.environ.get("CONDA_CHANNEL_ALIAS")
        self._channels = [f"{mirror.rstrip('/')}/conda-forge" if mirror else "conda-forge"]
        self._folder, self._client = folder, rattler.Client.from_config(config)
        self._gateway = rattler.Gateway(cache_dir=folder / "index", client=self._client)
        self._platforms = [rattler.Subdir(this_platform()), rattler.Subdir("noarch")]

    async def find(self, specs: Sequence[str]) -> list[CondaPackage]:
        """Returns the packages that match any of the specs."""
        found = await self._gateway.query(self._channels, self._platforms, _parsed(specs), recursive=False)
        return [record for records in found for record in records]

    async def solve(
        self,
        specs: Sequence[str],
        constraints: Sequence[str] = (),
        preferred: Sequence[CondaPackage] = (),
        with_driver: bool = True,
    ) -> list[CondaPackage]:
        system = [
            rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
            for name, version in (_SYSTEM | (_DRIVER if with_driver else {})).items()
        ]
        return await rattler.solve(
            self._channels,
            _parsed(specs),
            self._gateway,
            self._platforms,
            locked_packages=preferred,
            virtual_packages=system,
            constraints=constraints,
        )

    async def install(self, records: list[CondaPackage], folder: Path, final: Path) -> None:
        unpacked = self._folder / "unpacked"
        await rattler.install(
            records, folder, unpacked, show_progress=False, client=self._client, alternative_target_prefix=final
        )


def _parsed(specs: Sequence[str]) -> list[rattler.MatchSpec]:
    """Parses specs as conda does. rattler holds plain text to a stricter form, which has no hdf5=*=mpi_*."""
    return [rattler.MatchSpec(spec) for spec in specs]


@contextmanager
def conda_forge(doing: str) -> Iterator[CondaForge]:
    if bundle := variables.ca_bundle():
        os.environ.setdefault("SSL_CERT_FILE", bundle)
    with using(cache() / "packages" / "conda") as folder:
        try:
            yield CondaForge(folder)
        except GpumatrixError:
            raise
        except SolverError as error:
            raise BuildFailed(
                f"cannot {doing}, as conda-forge lacks those versions for {this_platform()}: {error!s:.500}; "
                "if they are a lock's, run `gpumatrix lock`"
            ) from None
        except Exception as error:  # rattler's errors have no common base
            raise BuildFailed(
                f"cannot {doing} from conda-forge: {error}; check the network, or name a mirror in CONDA_CHANNEL_ALIAS"
            ) from None


def exactly(pin: str) -> str:
    """The spec for name=version or name=version=build. The version may end in a star."""
    name, version, *build = pin.split("=")
    return " ".join([name, version if version.endswith("*") else f"=={version}", *build])


def as_pin(record: CondaPackage) -> str:
    return f"{record.name.normalized}={record.version}={record.build}"
