"""Chromium, offline, through Playwright."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")


DESKTOP, PHONE = 1100, 360
HEIGHTS = {DESKTOP: 800, PHONE: 740}


@contextmanager
def opened(path, width=DESKTOP):
    """Fails if the page logs an error, or asks for anything but itself."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page, problems = browser.new_page(viewport={"width": width, "height": HEIGHTS[width]}, offline=True), []
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url.split("#")[0] == path.as_uri() or problems.append(request.url))
        page.goto(path.as_uri())
        yield page
        assert not problems
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def dots(page, selector):
    return sum(path.get_attribute("d").count("M") for path in page.locator(f"{selector} path.dots").all())


def unfold(page):
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")


def is_on_screen(page, selector):
    box = page.locator(selector).bounding_box()
    return box["y"] >= -1 and box["y"] + box["height"] <= page.viewport_size["height"] + 1


def check_scrolling_is_shown(page):
    """Just the boxes that are cut off say that they scroll. Gives their number."""
    boxes = page.eval_on_selector_all(
        ".scroll:visible",
        "all => all.map(box => [box.scrollWidth > box.clientWidth + 1, box.previousElementSibling.checkVisibility()])",
    )
    assert all(is_cut == is_marked for is_cut, is_marked in boxes)
    return sum(is_cut for is_cut, _ in boxes)


def least_contrast(page, selector):
    """The least ratio of WCAG between a stroke and the page."""
    return page.eval_on_selector_all(
        selector,
        """paths => {
            const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
            const luminance = (colour) => {
                pen.fillStyle = colour;
                pen.fillRect(0, 0, 1, 1);
                const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(v => ((v / 255 + 0.055) / 1.055) ** 2.4);
                return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
            };
            const paper = luminance(getComputedStyle(document.body).backgroundColor);
            const ratios = paths.map(path => luminance(getComputedStyle(path).stroke) / paper);
            return Math.min(...ratios.map(ratio => Math.max(ratio, 1 / ratio)));
        }""",
    )


def check_every_plot(page):
    """Each has a title, two named axes with numbers, and a sentence, which is the key if there is no other."""
    figures = page.locator("figure:visible").all()
    assert figures
    for figure in figures:
        assert figure.locator("figcaption").inner_text() and figure.locator(".aside").inner_text().endswith(".")
        names = figure.locator("text.axis").all_text_contents()
        assert len(names) == 2 and all(names) and figure.locator("text:not(.axis)").count() >= 3
        assert figure.locator(".key span").count() or "Red, green and blue" in figure.inner_text()
        if "95% interval" in figure.locator(".key").inner_text():
            assert figure.locator("path.bars").evaluate("path => path.getTotalLength()") > 0


def check_the_dark_theme(page):
    def brightness(part):
        return page.evaluate(f"+getComputedStyle(document.body).{part}.match(/[0-9]+/g)[1]")

    assert brightness("backgroundColor") > 200 > 60 > brightness("color")
    page.emulate_media(color_scheme="dark")
    assert brightness("color") > 200 > 60 > brightness("backgroundColor")
