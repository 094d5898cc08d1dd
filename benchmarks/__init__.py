"""Each speed goal beside its baseline, measured in one run: `nox -s bench [-- NAME...]`."""
