"""What an operator sees and does in Prefect's UI, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from browser import browsing
from driving import Machine, eventually
from servers import proxy
from serving import Served

pytestmark = pytest.mark.slow
NAME = "rack/{1}"


@pytest.fixture(scope="module")
def page():
    with browsing() as opened:
        yield opened


@pytest.fixture(scope="module")
def served(tmp_path_factory, page):
    machine = Machine(tmp_path_factory.mktemp("operated"))
    machine.configure(f'machine = "{NAME}"\n[serve]\nwatch = 0\nsettle = 0\nhourly = ""')
    machine.configure('nightly = "0 2 29 2 *"\nweekly = "0 4 29 2 *"')
    machine("measure")
    served = Served(machine)
    with served.serving():
        served.secret = (machine.home.prefect / "secret").read_text()
        served.ui = served.url.removesuffix("/api")
        found = served.post("/deployments/filter", {}).json()
        served.ids = {each["name"].partition("-")[0]: each["id"] for each in found}
        page.goto(served.ui)
        page.locator("input[type=password]").fill(served.secret)
        page.get_by_role("button", name="Login").click()
        page.wait_for_url(re.compile("dashboard"))
        page.goto(f"{served.ui}/deployments/deployment/{served.ids['weekly']}")
        with page.expect_response(lambda response: response.request.method == "PATCH"):
            page.get_by_role("switch").last.click()
    with served.serving() as (_, output):
        served.said = output()
        yield served


def test_a_schedule_that_was_paused_is_announced_as_paused(served):
    assert re.search(r"weekly +full +paused", served.said)
    assert re.search(r"nightly +standard +next at \d{4}-02-29 02:00", served.said)


def test_a_custom_rerun_has_fields_and_its_regression_reads_as_a_finding(served, page):
    served.machine.script("bandwidth", "3")
    page.goto(f"{served.ui}/deployments/deployment/{served.ids['rerun']}/run")
    for field in ("reason", "profile", "only"):
        expect(page.get_by_text(re.compile(f"^{field}", re.I)).first).to_be_visible(timeout=60_000)
    page.locator("text=/^reason/i").first.locator("xpath=following::textarea[1]").fill("new {x}")
    page.get_by_role("button", name="Submit").click()
    eventually(lambda: served.states("rlperf-rerun") == ["Regression"])
    [run] = served.post("/flow_runs/filter", {"flows": {"name": {"any_": ["rlperf-rerun"]}}}).json()
    assert run["name"] == f"{NAME} standard: new {{x}}"

    def logs():
        found = served.post("/logs/filter", {"logs": {"flow_run_id": {"any_": [run["id"]]}}}).json()
        return "\n".join(entry["message"] for entry in found)

    eventually(lambda: "Finished in state" in logs())
    page.set_viewport_size({"width": 1400, "height": 4000})  # It draws only the lines in view.
    page.goto(f"{served.ui}/runs/flow-run/{run['id']}")
    [record] = served.finished("new {x}")
    for said in ("probe.bandwidth lost 70%", record.tracking.run_id):
        expect(page.get_by_text(said).first).to_be_visible(timeout=60_000)
    assert not re.search("Traceback|unexpected exception|exited with status", logs())


def test_a_run_that_takes_over_another_keeps_both_reasons(served):
    served.machine.script("bandwidth", "10")
    for reason in ("new riser", "new driver"):
        body = {"parameters": {"reason": reason}, "state": {"type": "SCHEDULED"}}
        served.post(f"/deployments/{served.ids['nightly']}/create_flow_run", body)
    eventually(lambda: {"Completed", "Merged"} <= set(served.states("rlperf-scheduled")))
    [record] = [each for each in served.finished("new") if "riser" in each.reason]
    assert sorted(record.reason.split("; ")) == ["new driver", "new riser"]


def test_a_prefect_profile_chooses_the_server_and_an_old_one_is_named(served, machine):
    profiles = machine.folder / "profiles.toml"
    machine.env |= {"PREFECT_PROFILES_PATH": str(profiles), "PREFECT_HOME": str(machine.folder)}
    with proxy(served.port, answers={"/api/admin/version": "2.20.4"}) as old:
        for url, said in ((served.url, "Nothing serves the machine"), (f"{old}/api", "too old")):
            profiles.write_text(
                f'active = "team"\n[profiles.team]\nPREFECT_API_URL = "{url}"\n'
                f'PREFECT_API_AUTH_STRING = "{served.secret}"\n'
            )
            assert said in machine("trigger", "--reason", "x", code=3).stderr
        done = machine("run", "--set", "retries=0", code=3)
    assert "it has version 2.20.4" in done.stdout
    assert machine.records.find("latest").verdict == "pass"
