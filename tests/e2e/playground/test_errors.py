"""Errors speak of what is on the page, and go when they stop being true."""

import re

import pytest
from playwright.sync_api import expect

from support.photos import encoded, noise

from .tab import (
    assert_composer_holds,
    button,
    converse,
    fill_settings,
    pick,
    refuse,
    send,
    wait_until_ready,
)

pytestmark = [pytest.mark.slow, pytest.mark.regression]

API_WORDS = re.compile(r"messages\[|\w_\w|truncation|Authorization|--")


def refusal_of(page, text):
    send(page, text)
    expect(page.locator("#notice")).to_be_visible()
    reason = page.locator("#notice").text_content()
    assert not API_WORDS.search(reason)
    return reason


def test_the_loading_error_clears_when_the_model_is_ready(page):
    loading = "The model is still loading."
    routes = re.compile("/(health|v1/chat/completions)$")
    page.route(routes, lambda route: refuse(route, 503, "engine_unavailable", loading))
    expect(page.locator("#status")).to_have_text(loading)
    assert refusal_of(page, "One") == loading
    page.unroute(routes)
    wait_until_ready(page)
    assert page.locator("#notice").is_hidden()
    assert_composer_holds(page, "One", [])


def test_needs_a_key_clears_when_the_server_returns_without_one(page):
    routes = re.compile("/(v1/.*|metrics)$")
    page.route(routes, lambda route: refuse(route, 401, "invalid_api_key", "Wrong key."))
    button(page, "Not now").click()
    send(page, "One")
    button(page, "Not now").click()
    expect(page.locator("#status")).to_have_text("Needs a key")
    expect(page.locator("#notice")).to_be_visible()
    page.unroute(routes)
    expect(page.locator("#status")).to_have_text("Ready")
    expect(page.locator(".chart", has_text="Running").locator("b")).to_have_text("0")
    expect(page.locator("#notice")).to_be_hidden()
    expect(button(page, "API key")).to_be_hidden()


def test_a_refused_file_is_named(page):
    converse(page, "One")
    pick(page, "good.png", encoded(noise(1)))
    pick(page, "notes.txt", b"Some notes")
    for system in ("", "Be brief."):  # which moves each message along
        fill_settings(page, system=system)
        assert re.fullmatch(r"notes\.txt: .* Remove it to go on\.", refusal_of(page, "Two"))


def test_a_placeholder_mismatch_says_what_to_type(page):
    pick(page, "a.png", encoded(noise(1)))
    assert "Type one for each image, or none." in refusal_of(page, "<image> or <image>?")


def test_an_overflow_offers_the_pages_own_steps(page):
    converse(page, "One")
    pick(page, "a.png", encoded(noise(1)))
    reason = refusal_of(page, "word " * 5000)
    assert re.match(
        r"The chat has [a-z ]*[\d,]+ tokens, and the model's context holds 4,096", reason
    )
    assert "set Image detail to Low, shorten the message, remove an image, or start a new" in reason
    page.get_by_label("Image detail").select_option("low")
    expect(page.locator("#notice")).to_be_hidden()
    assert "Image detail" not in refusal_of(page, "word " * 5000)
