"""The report and the MLflow UI, in real Chromium. The browser can reach loopback only."""

import shutil
import subprocess
import sys
from contextlib import chdir

import pytest
from playwright.sync_api import expect, sync_playwright

from lowtail.store.run_reader import RunReader
from report.samples import COST, OWN, RISKY, SCRIPT, awkward_run

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE = 60_000
POLICIES = ("logged", "rep-lcb", OWN)
METRICS = ("cvar", "cvar_low", "cvar_high", "mean")

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="There is no chromium on the PATH.")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    with chdir(folder):
        return RunReader(awkward_run(folder / "run"))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def page(browser):
    """A page on which a dialog, such as an injected script would open, fails the test."""
    page, dialogs = browser.new_page(), []
    page.set_default_timeout(PATIENCE)
    page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
    yield page
    page.close()
    assert dialogs == []


@pytest.fixture(scope="module")
def link(run):
    command = [sys.executable, "-m", "lowtail", "ui", str(run.path), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            said = server.stdout.readline()
            assert "http://127.0.0.1:" in said
            yield said.split()[-1]
        finally:
            server.terminate()


def test_the_report_opens_with_the_verdict_and_keeps_names_as_text(page, run):
    address, requests = (run.path / "report.html").as_uri(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address)
    expect(page.locator("h1")).to_be_in_viewport()
    expect(page.locator("h1")).to_contain_text("is better than current practice")
    expect(page.locator("h1")).to_contain_text(COST)
    expect(page.locator("#policies tbody tr")).to_have_count(len(POLICIES))
    for name in SCRIPT, RISKY:
        expect(page.locator("#departures")).to_contain_text(name)
    for name in OWN, COST:
        expect(page.locator("#returns svg text", has_text=name)).to_be_visible()
    expect(page.locator("script, img")).to_have_count(0)
    assert requests == [address]


@pytest.mark.parametrize(("media", "width"), [("screen", 360), ("screen", 800), ("print", 700)])
def test_the_report_fits_a_phone_and_a_sheet_of_paper(page, run, media, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(media=media)
    page.goto((run.path / "report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("details table").first.evaluate("e => e.checkVisibility()") == (
        media == "print"
    )


def test_the_runs_table_shows_each_policy_and_compares_them(page, run, link):
    page.set_viewport_size({"width": 4400, "height": 700})  # the table draws only what is in view
    page.goto(link)
    for name in POLICIES:
        row = page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))
        cells = page.locator(f"[row-id='{row.get_attribute('row-id')}']")
        shown = [cells.locator(f"[col-id='metrics.`{key}`']").inner_text() for key in METRICS]
        figures = run.records["evaluate"].policies[name]
        assert list(map(float, shown)) == pytest.approx([figures[key] for key in METRICS])
        row.get_by_role("checkbox").first.check()

    page.get_by_role("button", name="Compare").click()
    page.set_viewport_size({"width": 1400, "height": 900})
    expect(page.get_by_text("Comparing 3 Runs").first).to_be_visible(timeout=PATIENCE)
    for name in (*POLICIES, COST, *METRICS):
        expect(page.get_by_text(name, exact=True).first).to_be_attached(timeout=PATIENCE)
