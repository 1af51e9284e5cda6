"""The page, in a real browser."""

import json
import os
import re
import shutil

import pytest

from harness import write_report
from tests.report.examples import MARKUP_NAMES, make_budget_runs, make_run, make_runs

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver")
webdriver = pytest.importorskip("selenium.webdriver")

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]
GRAPH = '"><img src=x.png> $g$'
NAMES = [*MARKUP_NAMES, "</svg><u>1.23456</u>"]
REASON = "</td><script>alert(2)</script>"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    graph = {"dataset": GRAPH, "synthetic": True}
    rows = [
        make_runs(name, 80 - index / 10, seconds=3**index, seeds=3, **graph)
        for index, name in enumerate(NAMES)
    ]
    failed = make_run("big", status="OOM", message=REASON, **graph)
    directory = tmp_path_factory.mktemp("report")
    write_report([failed, *(run for row in rows for run in row)], directory)
    # The page must display without any other file.
    for name in ("figures", "report_files"):
        shutil.rmtree(directory / name)
    return directory / "report.html"


@pytest.fixture(scope="module")
def two_graph_page(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two-graphs")
    (directory / "audit.csv").write_text(
        "method,label,claim,verdict,exact,refuted,passed,evidence,problems,source_digest\n"
        "gcn,gcn,exact,biased,False,True,False,,,source-1\n"
        "steady,steady,exact,consistent,True,False,True,,,source-1\n"
    )
    records = [
        *make_runs("gcn", 80, seconds=5),
        *make_runs("steady", 79.9, seconds=9),
        make_run("erratic", 0, valid=(80,)),
        *(make_run("erratic", seed, valid=(50,)) for seed in range(1, 10)),
        *make_budget_runs("sampler", {100: 70, 1000: 75}),
        *make_runs("gcn", 70, dataset="pubmed"),
        *make_runs("steady", 69, dataset="pubmed"),
    ]
    write_report(records, directory)
    return directory / "report.html"


@pytest.fixture(scope="module")
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for flag in FLAGS:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


@pytest.fixture
def browser(chromium, page):
    set_viewport(chromium, 1200)
    chromium.get(page.as_uri())
    return chromium


def set_viewport(browser, width, media=""):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": media})


def get_texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
    return browser.execute_script(script, selector)


def load_page(browser, page):
    """What the page requests besides itself, and what the console says."""
    for log in ("performance", "browser"):
        browser.get_log(log)
    browser.get(page.as_uri())
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    sent = [each["params"] for each in events if each["method"] == "Network.requestWillBeSent"]
    urls = {each["request"]["url"] for each in sent} - {page.as_uri(), "data:,"}
    return urls, browser.get_log("browser")


def test_the_page_requests_nothing(browser, page):
    assert load_page(browser, page) == (set(), [])
    planted = page.with_name("planted.html")
    planted.write_text(page.read_text("utf-8").replace("<main>", "<main><img src=x.png>"), "utf-8")
    assert load_page(browser, planted) != (set(), [])


def test_the_answer_comes_first_and_the_graph_is_labelled_synthetic(browser):
    assert get_texts(browser, "main > :first-child dt") == [
        "For accuracy",
        "For speed",
        "For memory",
    ]
    assert get_texts(browser, ".pick b")[0] == NAMES[0]
    mentions = [text for text in get_texts(browser, "title, h2, h3, a, td, text") if GRAPH in text]
    assert len(mentions) >= 8
    assert all(f"{GRAPH} (synthetic)" in text for text in mentions)
    assert set(get_texts(browser, "#audit td:last-child")) == {"not audited"}


def test_markup_names_stay_text(browser):
    assert set(NAMES) <= set(get_texts(browser, "tbody th"))
    assert set(NAMES) == set(get_texts(browser, ".legend button"))
    assert set(NAMES) <= {
        text.lstrip("\N{ZERO WIDTH SPACE}") for text in get_texts(browser, "text")
    }
    assert get_texts(browser, "#failures td")[1:] == ["OOM", "0", REASON]
    assert len(get_texts(browser, "script, img, u")) == 1


def test_a_column_sorts_as_numbers_by_mouse_and_by_keyboard(browser):
    heading = browser.find_element("xpath", "//th[.='Total (s)']")
    methods = "#graph-1 [aria-label^=Runs] tbody:first-of-type th"
    heading.click()
    assert get_texts(browser, methods) == [*NAMES, "big"]
    assert heading.get_attribute("aria-sort") == "ascending"
    browser.find_element("xpath", "//th[.='Epoch (s)']/button").send_keys(webdriver.Keys.TAB)
    browser.switch_to.active_element.send_keys(webdriver.Keys.ENTER)
    assert get_texts(browser, methods) == [*reversed(NAMES), "big"]
    assert heading.get_attribute("aria-sort") == "descending"


@pytest.mark.parametrize(("width", "media"), [(340, ""), (700, "print")])
def test_nothing_overflows_a_phone_or_a_printed_page(browser, width, media):
    set_viewport(browser, width, media)
    script = "const root = document.documentElement; return root.scrollWidth - root.clientWidth"
    assert browser.execute_script(script) == 0


def test_a_highlight_applies_to_every_graph(browser, two_graph_page):
    browser.get(two_graph_page.as_uri())
    button = browser.find_element("css selector", ".legend button")
    script = (
        "return [...document.querySelectorAll('#graph-2 g[data-row]:not(.faded)')]"
        ".map(e => e.dataset.row)"
    )
    button.send_keys(webdriver.Keys.SPACE)
    assert set(browser.execute_script(script)) == {button.get_attribute("value")}
    assert get_texts(browser, "[aria-pressed=true]") == ["gcn", "gcn"]
    button.click()
    assert len(set(browser.execute_script(script))) == 2


def test_a_row_that_often_missed_the_target_sorts_after_those_that_never_did(
    browser, two_graph_page
):
    browser.get(two_graph_page.as_uri())
    browser.find_element("xpath", "//th[.='To target (s)']").click()
    methods = "#graph-1 [aria-label^=Runs] tbody:first-of-type th"
    assert get_texts(browser, methods) == ["gcn", "steady", "erratic"]


def test_a_graphs_link_leads_to_its_recommendation_with_the_audits_warning(browser, two_graph_page):
    browser.get(two_graph_page.as_uri())
    browser.find_element("link text", "pubmed").click()
    assert get_texts(browser, ":target > h2 + article .pick")[0] == "gcn"
    assert get_texts(browser, ":target .pick + .bad")[0] == "gcn failed the audit."
    assert {"failed", "passed"} < set(get_texts(browser, "#audit td:nth-child(3)"))


def test_every_table_and_figure_links_to_files_that_exist(browser, two_graph_page):
    browser.get(two_graph_page.as_uri())
    table_count, figure_count = (len(get_texts(browser, tag)) for tag in ("table", "figure"))
    assert get_texts(browser, ".heading a") == ["LaTeX", "CSV"] * table_count
    assert get_texts(browser, "figure a") == ["PDF", "PNG"] * figure_count
    paths = re.findall(r'href="([^"]+)" download', two_graph_page.read_text("utf-8"))
    assert "report_files/cora-score-and-cost-by-nodes-per-step.pdf" in paths
    assert len(set(paths)) == len(paths)
    assert all((two_graph_page.parent / path).stat().st_size for path in paths)


def test_every_column_of_a_table_of_runs_is_explained(browser):
    headings = set(get_texts(browser, "[aria-label^=Runs] thead th")) - {"Method"}
    assert "Epoch (s)" in headings
    assert headings < set(get_texts(browser, "#terms dt"))


def test_figures_keep_a_white_background_in_a_dark_high_contrast_theme(browser):
    features = {"forced-colors": "active", "prefers-color-scheme": "dark"}
    media = {"features": [{"name": name, "value": value} for name, value in features.items()]}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
    script = "return getComputedStyle(document.querySelector(arguments[0])).backgroundColor"
    assert browser.execute_script(script, "body") == "rgb(0, 0, 0)"
    for selector in ("figure svg", ".legend svg"):
        assert browser.execute_script(script, selector) == "rgb(255, 255, 255)"


def test_the_sticky_column_never_hides_the_keyboard_focus_on_a_phone(browser):
    set_viewport(browser, 360)
    buttons = browser.find_elements("css selector", "[aria-label^=Runs] thead button")
    script = """
        const done = arguments[0], button = document.activeElement;
        const sticky = button.closest("tr").cells[0];
        requestAnimationFrame(() => requestAnimationFrame(() => done(
            button.getBoundingClientRect().left - sticky.getBoundingClientRect().right)));
    """
    buttons[-1].send_keys("")
    for _ in buttons[2:]:
        browser.switch_to.active_element.send_keys(webdriver.Keys.SHIFT, webdriver.Keys.TAB)
        assert browser.execute_async_script(script) >= 0
    assert browser.switch_to.active_element == buttons[1]
