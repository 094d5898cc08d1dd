"""The folders, variables and agents' jobs of sessions that share an environment and a build."""
