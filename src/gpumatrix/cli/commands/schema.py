"""`schema`."""

import json
from argparse import Namespace

from gpumatrix.manifest import json_schema


def main(arguments: Namespace) -> int:
    print(json.dumps(json_schema(), indent=2))
    return 0
