"""Each press does one thing, and what it removes can be brought back."""

import pytest
from playwright.sync_api import expect

from support.photos import encoded, noise
from support.serving import CHAT

from .tab import (
    add_request_fields,
    assert_composer_holds,
    button,
    converse,
    dispatch_files,
    fill_settings,
    finished,
    hold_next_request,
    pick,
    send,
    transcript,
)

pytestmark = pytest.mark.slow

COPY_TEXT_AND_PICTURE = """async (bytes) => {
    const text = new Blob(["From a spreadsheet"], { type: "text/plain" });
    const picture = new Blob([new Uint8Array(bytes)], { type: "image/png" });
    const item = new ClipboardItem({ "text/plain": text, "image/png": picture });
    await navigator.clipboard.write([item]);
}"""


def double_click(page, name):
    """At a person's pace, so that the page has changed by the second click."""
    box = button(page, name).bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        page.wait_for_timeout(150)


@pytest.mark.regression
def test_retry_keeps_the_answer_while_the_server_is_down(page):
    before = converse(page, "One", "Two")
    page.context.set_offline(True)
    for _ in range(2):
        with page.expect_event("requestfailed", lambda request: request.url.endswith(CHAT)):
            button(page, "Retry").click()
        expect(page.locator("#notice")).to_contain_text("cannot be reached")
        assert transcript(page) == before
    assert_composer_holds(page, "", [])


@pytest.mark.regression
def test_retry_replaces_the_answer_only_once_the_next_begins(page):
    pick(page, "a.png", encoded(noise(1)))
    before = converse(page, "One")
    hold_next_request(page)
    button(page, "Retry").click()
    expect(button(page, "Stop")).to_be_visible()
    assert transcript(page) == before
    page.keyboard.press("Escape")
    finished(page)
    assert transcript(page) == before

    add_request_fields(page, guided_choice=["B"])
    button(page, "Retry").click()
    expect(finished(page).locator(".name, .answer")).to_have_text(["a.png", "B"])
    after = transcript(page)
    button(page, "Undo").click()
    assert transcript(page) == before
    button(page, "Redo").click()
    assert transcript(page) == after
    assert_composer_holds(page, "", [])


@pytest.mark.regression
def test_a_double_click_on_edit_removes_one_turn(page):
    page.set_viewport_size({"width": 1280, "height": 500})  # so each Edit comes to the same place
    converse(page, "Long\n" * 20, "Two", "Three")
    double_click(page, "Edit")
    assert page.locator(".turn").count() == 2
    assert_composer_holds(page, "Three", [])
    expect(page.get_by_label("Message")).to_be_focused()

    button(page, "Edit").click()
    double_click(page, "Undo")  # the second removal's Undo takes the place of the first's
    assert page.locator(".turn").count() == 2


@pytest.mark.regression
def test_a_double_click_on_send_does_not_cancel(page):
    held = hold_next_request(page)
    page.get_by_label("Message").fill("One")
    double_click(page, "Send")
    assert page.locator(".question").all_text_contents() == ["One"]
    expect(button(page, "Stop")).to_be_visible()
    held[0].continue_()
    finished(page)
    assert len(page.sent) == 1


@pytest.mark.regression
def test_a_double_click_on_stop_does_not_send_the_draft(page):
    hold_next_request(page)
    send(page, "One")
    page.get_by_label("Message").fill("Half typed")
    double_click(page, "Stop")
    assert len(page.sent) == 1
    assert_composer_holds(page, "One\nHalf typed", [])


@pytest.mark.regression
def test_a_late_click_on_stop_or_a_held_enter_does_not_send(page):
    held = hold_next_request(page)
    send(page, "One")
    page.get_by_label("Message").fill("Half typed")
    stop = button(page, "Stop").bounding_box()
    held[0].continue_()
    finished(page)
    page.mouse.click(stop["x"] + 20, stop["y"] + 10)
    assert_composer_holds(page, "Half typed", [])

    button(page, "Edit").focus()
    page.keyboard.down("Enter")
    page.keyboard.down("Enter")  # a repeat, which reaches the message box
    assert_composer_holds(page, "One\nHalf typed", [])
    assert len(page.sent) == 1


@pytest.mark.regression
def test_new_chat_before_the_first_token_is_empty(page):
    before = converse(page, "One")
    hold_next_request(page)
    send(page, "Two")
    with page.expect_event("requestfailed"):
        button(page, "New chat").click()
    assert (transcript(page), page.get_by_label("Message").input_value()) == ([], "")
    button(page, "Undo").click()
    assert transcript(page) == before
    assert_composer_holds(page, "Two", [])


@pytest.mark.regression
def test_every_removal_can_be_undone(page):
    dispatch_files(page, "drop", {f"{name}.png": encoded(noise(1)) for name in "ab"})
    before = converse(page, "One")
    page.get_by_label("Message").fill("Half typed")
    button(page, "Edit").click()
    assert_composer_holds(page, "One\nHalf typed", ["a.png", "b.png"])
    button(page, "Remove b.png").click()
    assert button(page, "Undo").is_visible()
    button(page, "Undo").click()
    assert_composer_holds(page, "One\nHalf typed", ["a.png", "b.png"])
    button(page, "Undo").click()
    assert transcript(page) == before
    assert_composer_holds(page, "Half typed", [])

    button(page, "Edit").click()
    converse(page, "Reworded")
    button(page, "New chat").click()
    button(page, "New chat").click()  # an empty chat is nothing to undo
    page.reload()
    button(page, "Undo").click()
    expect(page.locator(".question")).to_have_text("Reworded")
    button(page, "Undo").click()
    assert transcript(page) == before
    assert_composer_holds(page, "Reworded", [])
    expect(button(page, "Undo")).to_be_hidden()
    button(page, "Redo").click()
    expect(page.locator(".turn :is(.name, .question)")).to_have_text(["a.png", "b.png", "Reworded"])
    assert_composer_holds(page, "", [])

    button(page, "New chat").click()
    converse(page, "Anew")  # Undo would remove this turn
    expect(button(page, "Undo")).to_be_hidden()


@pytest.mark.regression
def test_text_with_a_picture_lands_where_it_is_pasted(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate(COPY_TEXT_AND_PICTURE, list(encoded(noise(1))))
    fill_settings(page, system="")
    page.keyboard.press("ControlOrMeta+V")
    assert page.get_by_label("System prompt").input_value() == "From a spreadsheet"
    page.get_by_label("Message").press("ControlOrMeta+V")
    assert_composer_holds(page, "From a spreadsheet", ["image.png"])
