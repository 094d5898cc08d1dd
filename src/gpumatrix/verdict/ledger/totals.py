"""Sees the ledgers of a launch as one. It has several where it was split."""

from collections.abc import Sequence

from gpumatrix.results import Case
from gpumatrix.verdict.ledger.cases import worse
from gpumatrix.verdict.ledger.ledger import Ledger


class Totals:
    def __init__(self, ledgers: Sequence[Ledger]) -> None:
        self.ledgers, self.launch = ledgers, ledgers[0].launch
        self.seconds = max(ledger.standing.seconds for ledger in ledgers)
        self.ledger_of = {number: ledger for ledger in ledgers for number in ledger.accounts}  # by attempt
        self.accounts = {number: self.ledger_of[number].accounts[number] for number in sorted(self.ledger_of)}
        self.logs = dict(sorted(each for ledger in ledgers for each in ledger.logs.items()))
        self.interruption = next((ledger.interruption for ledger in ledgers if ledger.interruption), None)
        self.machine_fault = next((ledger.machine_fault for ledger in ledgers if ledger.machine_fault), None)

    @property
    def counting(self) -> list[int]:
        """The attempts, without those of a program that was retried as a whole, and is judged by another."""
        return [number for number in self.accounts if number not in self.ledger_of[number].retries.attempts_aside]

    def notes(self) -> list[str]:
        of_diagnoses = [each.note for ledger in self.ledgers for each in ledger.diagnoses.values() if each.note]
        return [*(note for ledger in self.ledgers for note in ledger.notes), *of_diagnoses]

    def cases(self) -> list[Case]:
        """What is no test, such as a set-up or a file that skips itself, may come from every set of ranks."""
        cases: dict[str, Case] = {}
        for ledger in self.ledgers:
            for case in ledger.cases():
                cases[case.name] = worse(cases[case.name], case) if case.name in cases else case
        return list(cases.values())
