"""The ticks of the page's maps and charts."""

from itertools import pairwise

import pytest

from tests.support.program import listed, make_model


@pytest.fixture
def resize(browser):
    def to(width):
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    yield to
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def overlap(a, b):
    across = min(a["right"], b["right"]) - max(a["left"], b["left"])
    down = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
    return min(across, down) > 0.5


def test_ticks_thin_out_in_a_narrow_window(visit, ticks, resize, browser):
    visit("verify", "--inject", "gqa-mapping@2")
    counts = {}
    for width in (1200, 380):
        resize(width)
        for title in ("head", "position", "key", "layer", "relative error"):
            boxes = [box for _, box in ticks(title)]
            assert len(boxes) >= 2, title
            assert not any(overlap(a, b) for a, b in pairwise(boxes)), title
            assert min(box["height"] for box in boxes) >= 14
            counts[title, width] = len(boxes)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert counts["position", 380] < counts["position", 1200]


@pytest.mark.parametrize("rows", [7, 600])  # a map has at most 512 columns
def test_a_tick_stands_at_its_position(visit, ticks, tmp_path, rows):
    model = make_model(tmp_path / "m.gguf", "--layers", 1)
    tokens = listed(row % 500 for row in range(rows))
    find = visit("verify", model, "--tokens", tokens, "--inject", "norm-eps@0")
    picture = find(".cells")[0].rect
    assert len(ticks("position")) >= 5
    for label, box in ticks("position"):
        share = (box["left"] + box["width"] / 2 - picture["x"]) / picture["width"]
        assert share == pytest.approx((int(label) + 0.5) / rows, abs=0.003)


def test_sixty_layers_fit_the_page(visit, resize, tmp_path):
    sizes = ("--layers", 60, "--hidden", 32, "--ffn", 32, "--heads", 2, "--kv-heads", 2)
    model = make_model(tmp_path / "m.gguf", *sizes)
    resize(1200)
    find = visit("verify", model, "--tokens", "1,2,3", "--inject", "gate-up-swapped@59")
    assert [tick.text for tick in find(".map th span")] == [str(n) for n in range(0, 60, 5)]
    scroller = find(".scroll")[0]
    assert scroller.get_property("scrollWidth") == scroller.get_property("clientWidth")
