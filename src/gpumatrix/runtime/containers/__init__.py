"""The container engines: Docker, and Podman and Apptainer, which have no daemon."""
