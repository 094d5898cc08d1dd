"""The container engines without a daemon: Apptainer and Podman."""
