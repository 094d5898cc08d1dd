"""What `init` learns from a project's files, without running any of them, and the manifests that it fills in."""
