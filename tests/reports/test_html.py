"""Drives the page in headless Chromium."""

import pytest

from tests.support.program import listed, make_model, run

webdriver = pytest.importorskip("selenium.webdriver")
Keys = webdriver.Keys


def test_it_opens_on_the_cause_and_the_failing_site(visit):
    find = visit("verify", "--inject", "gqa-mapping@2")
    assert find("h1")[0].text == "DIVERGED at layer 2, attn_scores, heads 1-6 (of 8)"
    assert find("dd")[0].text.startswith("gqa-mapping: ")
    assert len(find("[data-site]")) == 71
    assert [cell.text for cell in find('[data-status="diverges"]')] == ["×", "×"]
    assert find(".detail h2")[0].text == "layer 2, attn_scores: diverges"
    assert [find(".cells canvas")[0].get_attribute(side) for side in ("height", "width")] == [
        "8",
        "40",
    ]
    assert len(find(".worst tbody tr")) == 5
    assert len(find("svg circle")) == 4


def test_a_click_shows_expected_and_actual_attention(visit, browser):
    find = visit("verify", "--inject", "mask-missing@1")

    def are_alike(site):
        find(f'[data-site="{site}"]')[0].click()
        expected, actual = (
            browser.execute_script("return arguments[0].toDataURL()", canvas)
            for canvas in find("figure canvas")[:2]
        )
        return expected == actual

    assert not are_alike("layer 1, attn_context")
    assert are_alike("layer 0, attn_probs")
    find('[data-site="logits"]')[0].click()
    assert (find(".detail h2")[0].text, find("figure")) == ("logits: agrees", [])


def test_it_works_by_keyboard(visit, browser):
    find = visit("verify", "--inject", "rope-position-restart@1")

    def press(*keys):
        webdriver.ActionChains(browser).send_keys(*keys).perform()

    press(Keys.TAB, Keys.RIGHT, Keys.UP)
    assert find(".detail h2")[0].text == "layer 2, v_proj: agrees"
    press(Keys.TAB, *[Keys.UP] * 4, *[Keys.LEFT] * 40, Keys.DOWN, Keys.RIGHT, Keys.RIGHT)
    assert find(".readout")[0].text.startswith("head 1, position 2, id ")


def test_light_and_dark(visit, browser):
    find = visit("verify")
    for scheme, paper in (("dark", "rgba(18, 22, 27, 1)"), ("light", "rgba(255, 255, 255, 1)")):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        browser.refresh()
        assert find("body")[0].value_of_css_property("background-color") == paper
        assert len(find("[data-site]")) == 71


def test_token_text_stays_text(visit, awkward):
    command, shown = awkward
    find = visit(*command)
    assert find('[data-label="token"]')[0].text.endswith(f'"{shown}"')
    find(".cells")[0].send_keys(Keys.LEFT * 3)
    assert f'"{shown}"' in find(".readout")[0].text
    assert (len(find("script")), find("img")) == (1, [])


def test_a_gate_shows_each_failing_case(visit, tmp_path):
    for name, fault in (("a", "head-tied"), ("b", "norm-eps@0")):
        run("verify", "--inject", fault, "--json", tmp_path / f"{name}.json")
    find = visit("report", tmp_path / "a.json", tmp_path / "b.json")
    assert find("h1")[0].text == "DIVERGED: 2 of 2 cases failed"
    assert [title.text for title in find(".detail h3")] == [
        "logits: diverges",
        "layer 0, attn_norm: diverges",
    ]
    assert len(find("a")) == len(find(".cells canvas")) == 2


def test_a_large_run_stays_small(visit, tmp_path):
    sizes = ("--layers", 32, "--hidden", 64, "--ffn", 64, "--heads", 32, "--kv-heads", 32)
    model = make_model(tmp_path / "m.gguf", *sizes, "--family", "mistral", "--window", 2)
    find = visit("verify", model, "--tokens", listed(range(512)), "--inject", "gate-up-swapped")
    assert (tmp_path / "report.html").stat().st_size < 5_000_000
    assert len(find('[data-status="diverges"]')) == 32
