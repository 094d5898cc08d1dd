from gpumatrix.results import Record


def render(records: list[Record]) -> str:
    return ""
