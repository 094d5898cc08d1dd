"""What the preparation scripts share. They can import it only once the package is installed."""

import argparse
import subprocess
import sys
from pathlib import Path

RESOURCES = Path("cpp/tests/resources")


def arguments(*options, flags=()):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for option in options:
        parser.add_argument(option)
    for flag in flags:
        parser.add_argument(flag, action="store_true")
    with open("calls.log", "a") as log:
        print(Path(sys.argv[0]).name, file=log)
    return parser.parse_args()


def copy(source, target):
    target = RESOURCES / target
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(Path(source).read_text())


def build(weights, engine):
    subprocess.run(["trtllm-build", weights, f"models/rt_engine/{engine}"], check=True)


def expect(engine):
    copy(RESOURCES / "models/rt_engine" / engine, f"data/{engine}")


def build_engine():
    copy(*sys.argv[1:])
