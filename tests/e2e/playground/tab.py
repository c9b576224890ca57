"""Opens the playground in a tab, and does there what a user does."""

from contextlib import contextmanager
from uuid import uuid4

from playwright.sync_api import expect

from support.serving import CHAT

NOT_LOCALHOST = "playground.test"  # resolves to loopback, but is not a secure context
TIMEOUT_MS = 90_000
DISPATCH_FILES = """async ([type, files]) => {
    const data = new DataTransfer();
    for (const [name, bytes] of files) data.items.add(new File([new Uint8Array(bytes)], name));
    const options = { bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data };
    const event = new (type === "paste" ? ClipboardEvent : DragEvent)(type, options);
    document.activeElement.dispatchEvent(event);
}"""


def fresh_url(server):
    """The page under a new loopback name, so that it starts with empty storage."""
    return f"http://{uuid4().hex}.localhost:{server.port}/"


@contextmanager
def visit(context, url, upstream=None, script=None):
    """Opens a tab, and fails on any script error or any request outside `url`.

    With `upstream`, requests under `url` are forwarded there, as a reverse proxy would do.
    `script` runs before the page's own.
    """
    earlier_tabs = set(context.pages)
    page = context.new_page()
    page.set_default_timeout(TIMEOUT_MS)
    page.errors, page.sent, crashes, urls = [], [], [], []
    page.on("pageerror", crashes.append)
    page.on("console", lambda line: line.type == "error" and page.errors.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.on("request", lambda it: it.url.endswith(CHAT) and page.sent.append(it.post_data_json))
    if upstream:
        page.route("**", lambda it: it.continue_(url=it.request.url.replace(url, upstream)))
    if script:
        page.add_init_script(script)
    page.goto(url)
    try:
        yield page
    finally:
        context.set_offline(False)
        for tab in set(context.pages) - earlier_tabs:
            tab.close()
    assert not crashes
    assert not [error for error in page.errors if "Failed to load resource" not in error]
    assert not [each for each in urls if not each.startswith((url, upstream or url, "data:"))]


def fill_settings(page, **settings):
    for name, value in settings.items():
        page.locator(f"#settings [name={name}]").fill(str(value))


def add_request_fields(page, **fields):
    """Adds fields to the page's requests, to control what the random model writes."""
    page.route(
        f"**{CHAT}", lambda route: route.continue_(post_data=route.request.post_data_json | fields)
    )


def dispatch_files(page, event, files):
    page.evaluate(DISPATCH_FILES, [event, [[name, list(data)] for name, data in files.items()]])


def pick(page, name, data):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add images").press("Enter")
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def finished(page, count=1):
    """Waits until `count` turns have finished, and returns the last."""
    expect(page.locator(".turn[aria-busy=false]")).to_have_count(count, timeout=TIMEOUT_MS)
    return page.locator(".turn").last


def assert_composer_holds(page, text, names):
    expect(page.get_by_label("Message")).to_have_value(text)
    expect(page.locator("#tray .name")).to_have_text(names)


def wait_until_ready(page):
    expect(page.locator("#status")).to_have_text("Ready", timeout=TIMEOUT_MS)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def converse(page, *questions):
    """Asks each question in turn, and returns the transcript."""
    for count, question in enumerate(questions, page.locator(".turn").count() + 1):
        send(page, question)
        finished(page, count)
    return transcript(page)


def transcript(page):
    return page.locator(".turn :is(.name, .question, .answer, .figures)").all_text_contents()


def hold_next_request(page):
    """Leaves the next chat request with no response. Returns a list that will hold its route."""
    held = []
    page.route(f"**{CHAT}", lambda route: held.append(route), times=1)
    return held


def refuse(route, status, code, message):
    route.fulfill(status=status, json={"error": {"message": message, "code": code, "param": None}})
