"""On a phone, everything is in sight and large enough to touch."""

import pytest
from playwright.sync_api import expect

from support.photos import encoded, noise

from .tab import (
    button,
    converse,
    dispatch_files,
    fill_settings,
    fresh_url,
    hold_next_request,
    send,
    visit,
    wait_until_ready,
)

pytestmark = [pytest.mark.slow, pytest.mark.regression]

UPRIGHT, ON_ITS_SIDE = {"width": 375, "height": 667}, {"width": 667, "height": 375}
SMALL_TARGETS = """() => [...document.querySelectorAll("button, input, select, textarea, summary")]
    .filter((node) => node.checkVisibility() && Math.min(node.offsetWidth, node.offsetHeight) < 44)
    .map((node) => node.outerHTML)"""
# As from a browser that does not count taps: both clicks have a `detail` of 1.
DOUBLE_TAP = """(node) => {
    const options = { bubbles: true, cancelable: true, detail: 1, pointerType: "touch" };
    const types = ["pointerdown", "click", "pointerdown", "click"];
    types.map((type) => new PointerEvent(type, options)).forEach((it) => node.dispatchEvent(it));
}"""


@pytest.fixture(scope="module")
def phone(browser):
    with browser.new_context(viewport=UPRIGHT, is_mobile=True, has_touch=True) as context:
        context.new_page()  # keeps the window open
        yield context


@pytest.fixture
def page(phone, server):
    with visit(phone, fresh_url(server)) as page:
        wait_until_ready(page)
        button(page, "Engine & settings").click()
        fill_settings(page, temperature=0, max_tokens=8)
        button(page, "Engine & settings").click()
        yield page


def attach_three_images_and_a_text_file(page):
    images = {f"IMG_2026122{day}_120000.png": encoded(noise(day)) for day in range(3)}
    dispatch_files(page, "drop", images | {"notes.txt": b"Some notes"})
    expect(page.locator(".refused")).to_have_count(1)


def expect_in_sight(locator):
    expect(locator).to_be_in_viewport(ratio=0.98, timeout=5000)


def test_a_request_that_fails_behind_the_charts_is_seen_and_keeps_its_box(page):
    held = hold_next_request(page)
    send(page, "One\nTwo\nThree")
    button(page, "Engine & settings").click()
    held[0].fulfill(status=500)
    expect(page.locator("#notice")).to_contain_text("500")
    was_seen = page.locator("#notice").is_visible()
    button(page, "Engine & settings").click()
    box = page.get_by_label("Message")
    box.screenshot()  # waits for a frame
    assert box.evaluate("box => box.scrollHeight - box.clientHeight") <= 1
    assert was_seen


def test_the_reason_for_refusing_a_fourth_file_is_in_sight(page):
    attach_three_images_and_a_text_file(page)
    expect_in_sight(page.locator(".refused .cost"))


def test_send_stays_on_screen_when_the_phone_is_on_its_side(page):
    page.set_viewport_size(ON_ITS_SIDE)
    attach_three_images_and_a_text_file(page)
    send(page, "A line\n" * 8)
    expect(page.locator("#notice")).to_be_visible()
    for part in ("#send", "#pick", "#question", "#notice", "#new-chat"):
        expect_in_sight(page.locator(part))
    expect_in_sight(button(page, "Remove notes.txt"))
    button(page, "View code").click()
    expect_in_sight(button(page, "Close"))


def test_a_double_tap_is_one_action(page):
    button(page, "Engine & settings").evaluate(DOUBLE_TAP)
    assert page.locator("#panel").is_visible()


def test_touch_targets_are_44_pixels(page):
    converse(page, "One")
    attach_three_images_and_a_text_file(page)
    button(page, "Remove notes.txt").click()
    for size in (UPRIGHT, ON_ITS_SIDE, {"width": 1024, "height": 768}):
        page.set_viewport_size(size)
        assert page.evaluate(SMALL_TARGETS) == []
    button(page, "View code").click()
    expect(page.locator("#code")).to_be_visible()
    assert page.evaluate(SMALL_TARGETS) == []
