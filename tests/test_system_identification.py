import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from browser import (
    DESKTOP,
    PHONE,
    check_every_plot,
    check_scrolling_is_shown,
    check_the_dark_theme,
    needs_chromium,
    opened,
)

import cachestate as cs

STUDY = Path(__file__).parent.parent / "examples" / "system_identification"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(STUDY)


def study(folder, *arguments):
    subprocess.run([sys.executable, STUDY, *map(str, arguments)], cwd=folder, check=True, capture_output=True)


def test_bayes_equals_a_posterior_mean_by_importance_sampling():
    from episodes import NOISE, PRIOR, bayes_estimates, draw

    rng = np.random.default_rng(0)
    episodes, rows = draw(3, rng, steps=4), rng.standard_normal((500_000, 3)) * PRIOR
    for inputs, following, estimates in zip(episodes.inputs, episodes.following, bayes_estimates(episodes)):
        for coordinate in 0, 1:
            weights = np.exp(-np.square(rows @ inputs[:3].T - following[:3, coordinate]).sum(1) / (2 * NOISE**2))
            assert estimates[3, coordinate] == pytest.approx(weights @ rows / weights.sum(), abs=0.01)
        assert not estimates[0].any()


def test_a_tiny_study_runs_end_to_end(tmp_path):
    study(tmp_path, "train", "--out", "w.pt", "--steps", 20, "--blocks", 2, "--width", 16)
    study(tmp_path, "analyse", "--weights", "w.pt", "--episodes", 64, "--report", "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["mean_ratio"]["low"] > 2 and report["swaps"][2]["value"] == pytest.approx(1)


@needs_chromium
def test_the_shipped_model_in_the_browser(tmp_path):
    from analyses import jacobians, predictions
    from episodes import Episodes, bayes_predictions

    study(tmp_path, "analyse", "--episodes", 256, "--out", "page.html", "--report", "r.json")
    for width in DESKTOP, PHONE:
        with opened(tmp_path / "page.html", width) as page:
            text = page.inner_text("main")
            assert "over 256 episodes" in text and "over 64 other pairs" in text and "below 0 or above 1" in text
            assert page.locator("#matrices th").all_inner_texts() == ["x1", "x2", "u", "next x1", "next x2"] * 3
            check_scrolling_is_shown(page)
    assert json.loads((tmp_path / "r.json").read_text())["mean_ratio"]["value"] < 1.59
    assert (STUDY / "weights.pt").stat().st_size < 2e6
    with opened(tmp_path / "page.html", width=360) as page:
        page.click("#new")
        for _ in range(8):
            page.click("#step")
        page.click("#back")
        assert page.inner_text("#status") == "7 of 23 moves seen"
        page.click("#play")
        page.get_by_text("23 of 23 moves seen").wait_for()
        steps = page.evaluate("episode.steps")
        assert len(steps) == 24
        for is_taken in True, False:
            for block in range(4):
                page.set_checked(f"#swap-{block}", is_taken)
            assert float(page.get_attribute("#moved b", "data-share")) == pytest.approx(float(is_taken))
        assert page.evaluate("scrollY") > 900 and page.locator("#play").bounding_box()["y"] < 100
        assert page.locator("#predictions path.dashed").count() == 2
        assert "The Jacobian's distance from the Bayes estimate" in page.inner_text("#errors")
        check_every_plot(page)
        check_the_dark_theme(page)
    shown = {key: np.array([[step[key] for step in steps]]) for key in steps[0]}
    network = cs.load_model(STUDY / "weights.pt")._network
    assert network.dtype == torch.float64
    assert np.allclose(shown["predicted"], predictions(network, shown["input"]), atol=1e-3)
    assert np.allclose(shown["jacobian"], jacobians(network, shown["input"]), atol=1e-3)
    assert np.allclose(shown["bayes"], bayes_predictions(Episodes(None, shown["input"], shown["following"])))
