"""Random suites with faults, under random options and later runs, get only the verdicts that the model allows."""

import copy
import shutil

import pytest
from random_suites import model
from random_suites.scenarios import draw_scenario
from random_suites.simulation import Simulation
from scripted import ScriptedRun, ctest_test

CASES, BATCH = 2000, 100
PROGRAMS = ("test_with_pytest.py", "test_with_unittest.py", "with-gtest", "with-catch2", "with-doctest")


@pytest.mark.parametrize("first", range(0, CASES, BATCH))
def test_every_verdict_is_one_that_the_model_allows(first, tmp_path, monkeypatch, capsys):
    run, out = ScriptedRun(tmp_path, monkeypatch, capsys), tmp_path / "results"
    wrong = []
    for seed in range(first, first + BATCH):
        scenario = draw_scenario(seed)
        simulation = Simulation(scenario.suites)
        launches = "".join(suite.as_toml({"LAUNCH": suite.name}) for suite in scenario.suites)
        run.set_up(launches, [ctest_test("t", "mpirun -n 2 with-gtest")], dict.fromkeys(PROGRAMS, simulation))
        results, after_first = [], None
        for arguments in scenario.commands(out):
            results.append(run.command("run", "s", "--device", "cpu", "--jobs", "3", *arguments))
            after_first = after_first or copy.deepcopy(simulation.journals)
        results.append(run.command("report", str(out), "--out", str(tmp_path / "report")))
        try:
            codes = [result.code for result in results]
            model.check(scenario, (after_first, simulation.journals), codes[:-1], codes[-1])
        except AssertionError as error:
            wrong.append(f"seed {seed}: {error}\n{scenario}\n{results}")
        shutil.rmtree(out)
    assert not wrong, "\n".join(wrong)
