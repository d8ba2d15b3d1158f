import json
import shutil

import pytest

from tests.support.program import make_model, run

AWKWARD = "</script><img src=x onerror=alert(1)>|`*a*_b_ [c](d) &amp; ]]> \x1b[2J\x07\n\ufffe"
AWKWARD_SHOWN = (
    r"</script><img src=x onerror=alert(1)>|`*a*_b_ [c](d) &amp; ]]> \x1b[2J\x07\n\xef\xbf\xbe"
)
HALF_A_CHARACTER = 3 + 0xE2


@pytest.fixture(scope="session")
def awkward_model(tmp_path_factory):
    """Its last token is AWKWARD."""
    model = make_model(tmp_path_factory.mktemp("awkward") / "a<b>|model", "--layers", 2)
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    last = next(piece for piece, index in vocabulary.items() if index == 511)
    vocabulary[AWKWARD] = vocabulary.pop(last)
    tokenizer["model"]["merges"] = []
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    return model


@pytest.fixture(params=[(511, AWKWARD_SHOWN), (HALF_A_CHARACTER, r"\xe2")], ids=["markup", "half"])
def awkward(request, awkward_model):
    """A command that diverges at an awkward token, and how reports should show that token."""
    token, shown = request.param
    return ("verify", awkward_model, "--tokens", f"{token},5,6", "--inject", "attn-scale@1"), shown


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for argument in (
        "--headless",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
    ):
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options=options, service=service) as driver:
        driver.set_network_conditions(offline=True, latency=0, throughput=0)
        yield driver


@pytest.fixture
def visit(browser, tmp_path):
    def open_report(*command):
        run(*command, "--html", tmp_path / "report.html")
        browser.get((tmp_path / "report.html").as_uri())
        return lambda selector: browser.find_elements("css selector", selector)

    yield open_report
    assert browser.get_log("browser") == []  # no error, and nothing that the page's policy blocked


@pytest.fixture
def ticks(browser):
    """Reads the ticks of the first axis with a title: each label, and its box on the page."""
    # The page lays its ticks out just before it paints a frame.
    script = """
        const [selector, done] = arguments;
        requestAnimationFrame(() => requestAnimationFrame(() => {
          const spans = document.querySelector(selector).querySelectorAll("span");
          done([...spans].map((span) => [span.textContent, span.getBoundingClientRect()]));
        }));
    """
    return lambda title, within="": browser.execute_async_script(
        script, f'{within} [data-axis="{title}"]'
    )
