"""Opens a page in headless Chromium with no network, and prints what it shows as JSON."""

import json
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
INSPECT_FIGURES = """[...document.querySelectorAll("svg")].map(svg => {
    const frame = svg.getBoundingClientRect();
    const cut = [...svg.querySelectorAll("text")].map(t => t.getBoundingClientRect())
        .filter(box => box.left < frame.left - 2 || box.right > frame.right + 2);
    return [svg.getAttribute("aria-label"), frame.height > 50 && !cut.length];
})"""
"""For each figure: its label, and whether it is visible with none of its text cut off."""

file, events = Path(sys.argv[1]).absolute(), []
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
    page = browser.new_context(offline=True, viewport={"width": 1100, "height": 900}).new_page()
    page.on("request", lambda request: events.append(request.url))
    for name in ("console", "pageerror", "dialog"):
        page.on(name, lambda event: events.append(repr(event)))
    page.goto(file.as_uri())
    page.evaluate("document.querySelector('details').open = true")
    page.screenshot(path=file.with_suffix(".png"), full_page=True)
    page.locator("pre").first.click()
    seen = {
        "events": events,
        "figures": page.evaluate(INSPECT_FIGURES),
        "selected": page.evaluate("getSelection().toString()"),
        "text": page.evaluate("document.body.textContent"),
        "foreign": page.locator("script, img, b").count(),
    }
    page.set_viewport_size({"width": 380, "height": 700})
    seen["overflows"] = page.evaluate("document.documentElement.scrollWidth > innerWidth")
print(json.dumps(seen))
