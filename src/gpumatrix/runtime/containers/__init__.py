"""The container engines: Docker, and Enroot, Apptainer and Podman, which have no daemon."""
