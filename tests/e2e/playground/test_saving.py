"""What a reload, a second tab and a browser with no storage do to the chat."""

import time

import pytest
from playwright.sync_api import expect

from support.photos import encoded, noise
from support.serving import is_at_rest, wait_for

from .tab import (
    TIMEOUT_MS,
    add_request_fields,
    assert_composer_holds,
    button,
    converse,
    fill_settings,
    finished,
    fresh_url,
    hold_next_request,
    pick,
    send,
    transcript,
    visit,
    wait_until_ready,
)

pytestmark = pytest.mark.slow

BLOCK_STORAGE = """for (const name of ["localStorage", "sessionStorage", "indexedDB"]) {
    Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError"); } });
}"""
FILL_STORAGE = """() => {
    for (let size = 1 << 22; size; size >>= 1) {
        try { sessionStorage.setItem(size, "x".repeat(size)); } catch {}
    }
}"""
COUNT_STORED_IMAGES = """() => new Promise((resolve) => {
    indexedDB.open("vergence-images").onsuccess = ({ target }) => {
        const counting = target.result.transaction("urls").objectStore("urls").count();
        counting.onsuccess = () => resolve(counting.result);
    };
})"""
WOULD_ASK_TO_STAY = "() => !dispatchEvent(new Event('beforeunload', { cancelable: true }))"


def reload(page):
    """Waits, as a user would when the browser asks, until the images are stored."""
    wait_for(lambda: not page.evaluate(WOULD_ASK_TO_STAY))
    page.reload()
    wait_until_ready(page)


def open_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    wait_until_ready(tab)
    return tab


@pytest.mark.regression
def test_a_reload_keeps_the_chat_the_settings_and_a_phone_photo(page):
    photo = encoded(noise(1, (2400, 1800)), "JPEG", quality=95)
    assert len(photo) > 4 << 20  # as base64, more than localStorage holds
    fill_settings(page, system="Be brief.", seed=7)
    page.get_by_label("Image detail").select_option("low")
    pick(page, "photo.jpg", photo)
    before = converse(page, "One")
    pick(page, "next.png", encoded(noise(2)))
    expect(page.locator("#tray .name")).to_have_text("next.png")
    page.get_by_label("Message").fill("Half typed")
    reload(page)
    assert transcript(page) == before
    assert_composer_holds(page, "Half typed", ["next.png"])
    expect(page.locator(".cost")).to_contain_text(["tokens at", "tokens at"], timeout=TIMEOUT_MS)

    button(page, "Retry").click()
    expect(button(page, "Undo")).to_be_visible(timeout=TIMEOUT_MS)
    is_the_same_request = page.sent[1] == page.sent[0]  # too large for pytest to compare
    assert is_the_same_request


@pytest.mark.regression
def test_a_reload_in_mid_answer_keeps_the_question_and_what_had_arrived(page, web, set_fault):
    hold_next_request(page)
    send(page, "One")
    page.get_by_label("Message").fill("Two")
    reload(page)
    assert page.get_by_label("Message").input_value() == "One\nTwo"

    set_fault("step-delay", 0.1)
    add_request_fields(page, ignore_eos=True)
    fill_settings(page, max_tokens=4000)
    button(page, "Send").click()
    expect(page.locator(".answer")).not_to_be_empty(timeout=TIMEOUT_MS)
    arrived = page.locator(".answer").text_content()
    reload(page)
    turn = finished(page)
    assert turn.locator(".answer").text_content().startswith(arrived)
    expect(turn.locator(".error")).to_be_visible()
    wait_for(lambda: is_at_rest(web))


@pytest.mark.regression
def test_a_new_tab_starts_from_the_latest_chat_and_each_keeps_its_own(page):
    first = converse(page, "One")
    reload(page)
    other = open_tab(page)
    assert transcript(other) == first
    button(other, "New chat").click()
    second = converse(other, "Two")
    reload(other)
    reload(page)
    assert (transcript(page), transcript(other)) == (first, second)
    other.close()
    assert transcript(open_tab(page)) == second


def test_an_image_that_no_tab_has_used_for_a_week_is_deleted_and_reported_lost(page):
    pick(page, "old.png", encoded(noise(1)))
    converse(page, "One")
    reload(page)
    later = page.context.new_page()
    later.add_init_script(f"localStorage.clear(); Date.now = () => {time.time() + 8 * 86400}e3")
    later.goto(page.url)
    wait_for(lambda: later.evaluate(COUNT_STORED_IMAGES) == 0)
    reload(page)
    expect(page.locator(".refused")).to_contain_text("did not keep this image")
    converse(page, "Two")
    assert page.sent[-1]["messages"][0]["content"] == "One"


def test_with_storage_blocked_the_chat_works_and_warns(desktop, server):
    with visit(desktop, fresh_url(server), script=BLOCK_STORAGE) as page:
        wait_until_ready(page)
        expect(page.locator("#unsaved")).to_be_hidden()
        fill_settings(page, max_tokens=8)
        pick(page, "a.png", encoded(noise(1)))
        converse(page, "One")
        assert len(page.sent[0]["messages"][0]["content"]) == 2
        expect(page.locator("#unsaved")).to_be_visible()
        assert page.evaluate(WOULD_ASK_TO_STAY)


def test_full_storage_warns_until_there_is_room_and_a_damaged_copy_is_passed_over(page):
    page.evaluate(FILL_STORAGE)
    page.get_by_label("Message").fill("word " * 100)
    assert page.evaluate(WOULD_ASK_TO_STAY)
    expect(page.locator("#unsaved")).to_be_visible()
    page.evaluate("sessionStorage.removeItem(1 << 22)")
    expect(page.locator("#unsaved")).to_be_hidden()

    page.add_init_script(
        "for (const name of Object.keys(sessionStorage)) sessionStorage[name] = '{'"
    )
    reload(page)
    assert_composer_holds(page, "", [])
