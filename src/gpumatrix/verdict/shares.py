"""What one shard's share of a launch leaves for the other shares to prove. `report` fails what none has proved."""

from collections.abc import Sequence

from gpumatrix.matrix import Launch
from gpumatrix.results import Case, Failure, LaunchResult
from gpumatrix.verdict import proof
from gpumatrix.verdict.ledger.ledger import Ledger
from gpumatrix.verdict.waivers import waived_cases


def left_unproved(
    launch: Launch, result: LaunchResult, ledgers: Sequence[Ledger], listed: Sequence[str]
) -> list[Failure]:
    """Returns what the launch must show, and the share has not.

    A failure's message is the same in every shard, and its details have this shard's reason.
    """
    # A waiver meets a pattern only if it covers the tests of the other shares too.
    own = {case.name: case for case in (*waived_cases(launch), *result.cases)}
    cases = [*own.values(), *(Case(test, "skipped") for test in listed if test not in own)]
    own_reasons = proof.why_patterns_are_unmet(launch, list(own.values()))
    unproved = []
    for claim, why in proof.why_patterns_are_unmet(launch, cases).items():
        is_elsewhere = own_reasons.get(claim) == proof.NO_SUCH_CASE and why != proof.NO_SUCH_CASE
        unproved.append(Failure("nothing-ran", claim, details="" if is_elsewhere else own_reasons.get(claim, "")))
    if result.failures:
        return unproved
    if proof.is_waived_whole(launch, cases):
        return []
    if not proof.any_ran(result.cases):
        unproved.insert(0, Failure("nothing-ran", "no case passed", details=proof.describe_skips(result.cases)))
    return [*unproved, *proof.lacking_output(launch, ledgers), *proof.lacking_evidence(launch, ledgers)]
