"""Chromium, offline, through Playwright."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")


@contextmanager
def opened(path, width=1100):
    """Fails if the page logs an error, or asks for anything but itself."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page, problems = browser.new_page(viewport={"width": width, "height": 900}, offline=True), []
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url.split("#")[0] == path.as_uri() or problems.append(request.url))
        page.goto(path.as_uri())
        yield page
        assert not problems
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def dots(page, selector):
    return sum(path.get_attribute("d").count("M") for path in page.locator(f"{selector} path.dots").all())


def check_every_plot(page):
    """Each has a title, two named axes with numbers, and a sentence, which is the key if there is no other."""
    figures = page.locator("figure:visible").all()
    assert figures
    for figure in figures:
        assert figure.locator("figcaption").inner_text() and figure.locator(".aside").inner_text().endswith(".")
        names = figure.locator("text.axis").all_text_contents()
        assert len(names) == 2 and all(names) and figure.locator("text:not(.axis)").count() >= 3
        assert figure.locator(".key span").count() or "Red, green and blue" in figure.inner_text()


def check_the_dark_theme(page):
    def brightness(part):
        return page.evaluate(f"+getComputedStyle(document.body).{part}.match(/[0-9]+/g)[1]")

    assert brightness("backgroundColor") > 200 > 60 > brightness("color")
    page.emulate_media(color_scheme="dark")
    assert brightness("color") > 200 > 60 > brightness("backgroundColor")
