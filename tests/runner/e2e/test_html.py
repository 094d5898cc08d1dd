"""report.html, as a real browser shows it."""

import cProfile
import json
import os
import shlex
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import combinations

import pytest
from harness import Gpumatrix, wait_until

from gpumatrix.reports import html
from gpumatrix.results import AttemptResult, Case, Failure, LaunchResult, Record, Settings, Source, StackGroup

pytestmark = pytest.mark.xdist_group("browser")


class Browser:
    """One tab of Chromium, driven through its DevTools pipe."""

    def __init__(self, process):
        self.process, self.events, self.session = process, [], {}
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.session = {"sessionId": self.call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]}
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self.process.stdin.write(json.dumps({"id": 1, "method": method, "params": params, **self.session}).encode())
        self.process.stdin.write(b"\0")
        self.process.stdin.flush()
        while "id" not in (message := json.loads(b"".join(iter(self._byte, b"\0")))):
            self.events.append(message)
        return message["result"]

    def _byte(self):
        byte = self.process.stdout.read(1)
        assert byte, "chromium ended"
        return byte

    def js(self, expression):
        answer = self.call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True, userGesture=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def all(self, selector, value="e.textContent.trim()"):
        return self.js(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {value})")

    def seen(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, path, width=1200, scheme="light"):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        wait_until(lambda: self.js("true") and self.seen("Page.loadEventFired"))


@contextmanager
def chromium(program, profile):
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--remote-debugging-pipe"]
    flags += ["--disable-background-networking", "--no-proxy-server", f"--user-data-dir={profile}"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with subprocess.Popen(
        ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"DBUS_SESSION_BUS_ADDRESS": "disabled:", "DBUS_SYSTEM_BUS_ADDRESS": "disabled:"},
    ) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with chromium(program, tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture
def show(browser, tmp_path):
    def render_and_open(records, **settings):
        (tmp_path / "report.html").write_text(html.render(records))
        browser.open(tmp_path / "report.html", **settings)
        return browser

    return render_and_open


@pytest.fixture
def server():
    """Notes every request that reaches it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        listening.requests, listening.url = [], f"http://127.0.0.1:{listening.server_port}"
        threading.Thread(target=listening.serve_forever, args=[0.05]).start()
        yield listening
        listening.shutdown()


MANIFEST = """
[suites.demo]
launches = [
  { name = "ranks", pytest = "test_demo.py", ranks = 3 },
  { name = "waived", command = "true" },
  { name = "huge", command = "true", host-memory = 999999999 },
]
[[waivers]]
launch = "waived"
action = "skip"
reason = "the switch is being replaced"
"""
TESTS = """
import os

def test_speed(record_property):
    record_property("GB/s", 41.5)

def test_sum():
    print("</pre><h1>from the log</h1>")
    assert os.environ["OMPI_COMM_WORLD_RANK"] != "1", "<b>bold</b> & wrong"
"""


@pytest.fixture(scope="module")
def real_results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    (project := folder / "project").mkdir()
    (project / "gpumatrix.toml").write_text(MANIFEST)
    (project / "test_demo.py").write_text(TESTS)
    result = Gpumatrix(folder)("-C", project, "run", "demo", "--runtime", "host", "--out", folder / "it's #1 ré")
    assert result.code == 1, result
    return result.out / "demo"


def session(name, status="passed", launches=None, **fields):
    launches = launches or [LaunchResult("a", 2, status, seconds=1, started=100)]
    return Record(name, status, exit_code=int(status == "failed"), started=100, launches=launches, **fields)


def test_a_real_failure_is_shown_by_test_and_rank(browser, real_results):
    browser.open(real_results / "report.html")
    assert browser.all("h1") == ["demo failed"]
    assert browser.all("article .cases tbody tr", "[...e.cells].slice(0, 4).map(c => c.className || c.innerText)") == [
        ["test_demo.py::test_sum", "passed", "failed", "passed"],
        ["test_demo.py::test_speed", "passed", "passed", "passed"],
    ]
    text = browser.js("document.body.innerText")
    for shown in (
        "on rank 1",
        "test_demo.py:9",
        "<b>bold</b> & wrong",
        "GB/s 41.5",
        "being replaced",
        "left out: needs",
    ):
        assert shown in text
    assert "cores" in browser.all("dt")
    links = browser.all("a[href]:not([href^='#'])", "decodeURIComponent(e.pathname)")
    assert str(real_results / "ranks/rank-1.log") in links and all(map(os.path.isfile, links))
    assert not browser.seen("Log.entryAdded") and not browser.seen("Runtime.exceptionThrown")


def test_the_repro_command_is_copied_with_the_folder_of_the_results(browser, real_results):
    browser.open(real_results / "report.html")
    browser.call("Emulation.setFocusEmulationEnabled", enabled=True)
    browser.call("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])
    browser.js("document.querySelector('.command button').click()")
    copied = wait_until(lambda: browser.js("navigator.clipboard.readText()"), 20)
    relative = str(real_results.relative_to(real_results.parents[1]))  # to where the run was started
    assert shlex.split(copied) == ["gpumatrix", "repro", relative, "--session", "demo", "--only", "ranks"]


def test_it_follows_the_colour_scheme_and_fits_a_phone(browser, real_results):
    def brightness(style):
        return int(browser.js(f"getComputedStyle(document.body).{style}.match(/\\d+/)[0]"))

    for scheme, sign in (("light", 1), ("dark", -1)):
        browser.open(real_results / "report.html", width=360, scheme=scheme)
        assert sign * (brightness("backgroundColor") - brightness("color")) > 150
        browser.all("details", "e.open = true")
        assert browser.js("document.documentElement.scrollWidth") <= 360


def test_markup_stays_text_and_no_request_leaves_the_page(show, server, tmp_path):
    text = f"\"'></title></pre></svg><img src={server.url}/img><script>window.ran = 1</script>"
    failure = Failure("crash", text, 0, text, text, 1, text + "!", text, text, text)
    case = Case(text, "failed", ranks={"failed": [0], text: [1]}, message=text, properties={text: text})
    launch = LaunchResult(text, 2, "failed", 1, started=1, gpus=[text], failures=[failure], cases=[case], notes=[text])
    launch.rerun, launch.command, launch.env = text, text, {text: text}
    launch.stacks = [StackGroup([0], text, [text], [text])]
    launch.logs = [f"{server.url}/log", f"//127.0.0.1:{server.server_port}/log", "../../outside", "javascript:1"]
    record = session(text, "failed", [launch], suite=text, sm=text, transport=text, family=text, error=text)
    record.machine, record.packages, record.notes = {text: text}, {text: text}, [text, "\x1b[2J\ud800"]
    record.source, record.settings = Source(text, commit=text), Settings(env={text: text}, waivers=[{"reason": text}])
    for records in ([record], [record, session("other")]):
        page = show(records)
        assert page.js("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 1]
        assert text in page.all("pre") and text in page.all(".cases td") and r"\x1b[2J\ud800" in page.all(".note")
        assert all(
            link.startswith(tmp_path.as_uri())
            for link in page.all("a", "new URL(e.getAttribute('href'), location).href")
        )
        requested = {each["request"]["url"] for each in page.seen("Network.requestWillBeSent")}
        assert requested == {(tmp_path / "report.html").as_uri()}

    # Should markup ever get through, the page's policy stops it. Without the policy, the server does see it.
    load_image = f"new Promise(done => Object.assign(new Image(), {{onerror: () => done(), src: '{server.url}/x'}}))"
    page.js(load_image)
    assert server.requests == []
    (tmp_path / "bare.html").write_text("<p>")
    page.open(tmp_path / "bare.html")
    page.js(load_image)
    assert server.requests == ["/x"]


def test_the_matrix_is_a_grid_that_leads_to_sessions_with_failures_first(show):
    records = [
        session(f"kv-{sm}-{transport}-{family}", suite="kv", sm=sm, transport=transport, family=family)
        for sm in ("100", "90")
        for transport in ("mpi", "ucx")
        for family in ("gpt", "t5")
    ]
    records[-1] = session("kv-90-ucx-t5", "failed", suite="kv", sm="90", transport="ucx", family="t5")
    records[-1].launches[0].stacks = [StackGroup([0, 2], "ranks 0, 2 in MPI_Barrier", ["sync (kv.cpp:7)"])]
    page = show(records)
    assert page.all(".matrix tr", "[...e.cells].map(c => c.querySelector('a')?.className ?? c.innerText)") == [
        ["", "SM 90", "SM 100"],
        ["", "mpi", "ucx", "mpi", "ucx"],
        ["kv gpt", "passed", "passed", "passed", "passed"],
        ["kv t5", "passed", "failed", "passed", "passed"],
    ]
    assert page.all(".stack summary, .stack pre") == ["ranks 0, 2 in MPI_Barrier", "sync (kv.cpp:7)"]
    page.js("document.querySelector('.matrix a').click()")
    assert page.all(".session[open] > summary b") == ["kv-90-ucx-t5", "kv-90-mpi-gpt"]


def test_the_timeline_puts_launches_on_their_gpus_without_overlap(show):
    runs = {"wide": (0, 10, ["GPU-0", "GPU-1"]), "late": (10, 30, ["GPU-1"]), "x": (0, 20, []), "y": (5, 20, [])}
    launches = [
        LaunchResult(name, 2, "passed", seconds, started=100 + start, gpus=gpus)
        for name, (start, seconds, gpus) in runs.items()
    ]
    page = show([session("s", launches=launches)])
    boxes = page.all(".timeline rect", "e.getBoundingClientRect().toJSON()")
    names = page.all(
        ".timeline a", "e.closest('.timeline > svg').previousSibling.title + ' ' + e.lastChild.textContent"
    )
    assert names == ["CPU x", "CPU y", "GPU-0 wide", "GPU-1 wide", "GPU-1 late"]
    assert boxes[4]["width"] == pytest.approx(3 * boxes[3]["width"], rel=0.02)
    assert all(a["top"] != b["top"] or a["right"] <= b["left"] + 2 for a, b in combinations(boxes, 2))


def test_attempts_flaky_and_slow_tests_and_the_use_of_the_gpus(show):
    attempts = [
        AttemptResult("first", 100, 10, part=1, gpus=["GPU-0"]),
        AttemptResult("first", 100, 20, part=2, gpus=["GPU-1"]),
        AttemptResult("retry", 110, 6, part=1, gpus=["GPU-0"]),
    ]
    launch = LaunchResult("a", 1, "passed", 20, started=100, gpus=["GPU-0", "GPU-1"], attempts=attempts)
    launch.gpu_pool = ["GPU-0", "GPU-1", "GPU-2"]
    launch.cases = [
        Case("<b>quick", "passed", 5, {"passed": [0]}, flaky=True),
        Case("slow", "passed", 19, {"passed": [0]}),
    ]
    launch.retried = [Failure("crash", "<b>died", 0, "<b>quick", attempt=1, history="new: last passed at a1b2c3d")]
    page = show([session("s", launches=[launch])])
    assert page.all(".timeline > span[title]", "e.title") == ["GPU-0", "GPU-1", "GPU-2"]
    assert page.all(".timeline title", "e.textContent") == [
        "s/a, part 1: flaky, 10.0 s",
        "s/a, part 1, retry: passed, 6.0 s",
        "s/a, part 2: passed, 20.0 s",
    ]
    assert page.all(".use")[0].startswith("60% of the GPUs' time was used")
    assert page.all("#flaky p b, #flaky pre, #flaky .note") == [
        "crash on rank 0 in <b>quick",
        "<b>died",
        "new: last passed at a1b2c3d",
    ]
    assert page.all("#slowest td:nth-child(2)") == ["slow", "<b>quick"]


def many_cases(count, failing):
    cases = [Case(f"Suite.Case{number}", "passed", 0.1, {"passed": list(range(8))}) for number in range(count)]
    for case in cases[count - failing :]:
        case.outcome, case.ranks = "failed", {"failed": [7], "passed": list(range(7))}
    failures = [Failure("assertion", "wrong", 7, case.name, log_tail="x" * 3000) for case in cases[count - failing :]]
    return session("big", "failed", [LaunchResult("a", 8, "failed", started=1, cases=cases, failures=failures)])


def test_passed_cases_are_capped_but_figures_and_failures_are_not():
    record = many_cases(10_000, failing=3)
    record.launches[0].cases[9000].properties = {"rate": "77.7"}
    page = html.render([record])
    assert len(page) < 150_000
    assert f"{9997 - html.MOST_PASSED} more passed" in page and "77.7" in page and "<td>Suite.Case9999<" in page


def test_ten_thousand_failures_are_all_listed_with_linear_work():
    def calls_to_render(count):
        record = many_cases(count, failing=count)
        with cProfile.Profile() as profile:
            page = html.render([record])
        assert page.count('<td class="failed">') == count and len(page) < 60_000 + 300 * count
        return sum(function.callcount for function in profile.getstats())

    html.template()
    assert calls_to_render(10_000) < 11 * calls_to_render(1000)


@pytest.mark.parametrize("state", ["damaged", "unwritable"])
def test_the_template_cache_cannot_break_a_report(gpumatrix, real_results, tmp_path, state):
    def report():
        result = gpumatrix("report", real_results, "--out", tmp_path, env={"GPUMATRIX_CACHE": tmp_path / "cache"})
        assert result.code == 1 and "test_sum" in (tmp_path / "report.html").read_text(), result
        (tmp_path / "report.html").unlink()

    if state == "damaged":
        report()
        (compiled,) = tmp_path.glob("cache/state/template-*")
        compiled.write_bytes(compiled.read_bytes()[:20])
    else:
        (tmp_path / "cache").write_text("a file, where even root cannot make a folder")
    report()
