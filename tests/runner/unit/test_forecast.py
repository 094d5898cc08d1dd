"""What `plan` expects of a session, and which waivers it takes for the host's GPUs."""

import json

import pytest
from harness import made_up_gpus


def planned(gpumatrix, folder, gpus, *options):
    result = gpumatrix("plan", "s", "--json", *options, cwd=folder, gpus=gpus)
    return json.loads(result.stdout)["sessions"][0]


def launches(*tables):
    named = (f'{{ name = "l{number}", pytest = "test_a.py", {keys} }}' for number, keys in enumerate(tables))
    return f"suites.s.launches = [{', '.join(named)}]\n"


HOUR_ON_2 = "gpus = 2, expected-time = 3600"


@pytest.mark.parametrize(
    ("tables", "gpus", "options", "expected"),
    [
        ([HOUR_ON_2] * 3, 4, [], (7200, 6, 4, 0)),
        ([HOUR_ON_2] * 3, 4, ["--jobs=1"], (10800, 6, 4, 0)),
        ([HOUR_ON_2] * 3, 0, [], (10800, 6, 2, 0)),
        ([f"{HOUR_ON_2}, split = 2", "gpus = 1"], 8, [], (1800, 2, 8, 1)),
        ([f"{HOUR_ON_2}, isolated = true"] * 2, 4, [], (3600, 4, 4, 0)),
        ([f"{HOUR_ON_2}, isolated = true"] * 2, 4, ["--runtime=host"], (7200, 8, 4, 0)),
    ],
)
def test_time_and_gpu_hours(gpumatrix, project, tables, gpus, options, expected):
    plan = planned(gpumatrix, project(launches(*tables)), made_up_gpus(gpus), *options)
    assert tuple(plan["forecast"].values()) == expected


def test_the_history_goes_before_the_manifests_time(gpumatrix, project):
    folder = project('suites.s.launches = { name = "forecast", command = "true", expected-time = 600 }')
    assert "forecast: 10 min" in gpumatrix("plan", cwd=folder).stdout
    gpumatrix("run", "s", "--runtime", "host", cwd=folder)
    assert planned(gpumatrix, folder, [])["forecast"]["seconds"] < 100


@pytest.mark.parametrize(
    ("sms", "is_skipped", "models"), [([90], True, []), ([80], False, []), ([90, 80], False, ["Made-up 80"])]
)
def test_a_waiver_for_an_sm_goes_by_the_gpu(gpumatrix, project, sms, is_skipped, models):
    folder = project(launches("gpus = 1") + 'waivers = [{ action = "skip", reason = "r", sm = 90 }]')
    gpus = [gpu for number, sm in enumerate(sms) for gpu in made_up_gpus(1, sm, first=number)]
    (launch,) = planned(gpumatrix, folder, gpus)["launches"]
    assert ("skip" in launch, launch["gpu-model"]) == (is_skipped, models)


def test_a_launch_that_is_waived_on_this_sm_is_not_left_out_for_want_of_gpus(gpumatrix, project):
    folder = project(launches("gpus = 8") + 'waivers = [{ action = "skip", reason = "r", sm = 90 }]')
    (launch,) = planned(gpumatrix, folder, made_up_gpus(1))["launches"]
    assert "skip" in launch and "left-out" not in launch
