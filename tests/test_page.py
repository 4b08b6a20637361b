"""The chat page, in headless Chromium, against the server on loopback."""

import contextlib
import re
import subprocess
from pathlib import Path

import pytest
import scripted
import serving
from playwright.sync_api import expect, sync_playwright

REASONING = "Blue light <b>scatters</b> most."
MARKUP = '<img src="x" onerror="window.ran = 1"><script>window.ran = 1</script> ![a](b)'
ANSWER = f"Café ☕ is **hot** and `a<b`.\n\n{MARKUP}\n\n3. one\n4. two\n\n```html\n<i>**x**\n```"
SCRIPTS = {"": f"<think>{REASONING}</think>{ANSWER}", "<|direct|>": "At once."}
THINKING = scripted.Markup(
    "{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}"
    "{% if enable_thinking is false %}<|direct|>{% endif %}<|turn|>assistant\n{% endif %}",
    added=("<think>", "</think>"),
)
CONTEXT = 1024

# Hands the server's bytes to the page seven at a time, which splits events and characters. The
# stream stalls after the event with `holdAfter` tokens, until `release()` or the page's abort.
SLOW_NETWORK = """
const realFetch = fetch;
window.fetch = async (route, options) => {
  const response = await realFetch(route, options);
  if (!response.headers.get("content-type").startsWith("text/event-stream")) return response;
  const events = (await response.text()).split(/(?<=\\n\\n)/);
  const start = async stream => {
    options.signal.onabort = () => stream.error(options.signal.reason);
    for (const event of events) {
      const bytes = new TextEncoder().encode(event);
      for (let at = 0; at < bytes.length; at += 7) stream.enqueue(bytes.slice(at, at + 7));
      if (Number(/"predicted_n": *(\\d+)/.exec(event)?.[1]) >= window.holdAfter) {
        window.holdAfter = undefined;
        await new Promise(resolve => Object.assign(window, { release: resolve, stream }));
      }
    }
    stream.close();
  };
  return new Response(new ReadableStream({ start: stream => { start(stream); } }));
};
"""
# The script's tokens are fixed by its seed. These counts end in its reasoning, and in its answer.
IN_REASONING, IN_ANSWER = 5, 24

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = subprocess.check_output([Path(__file__).with_name("browser")], text=True).strip()
    flags = ["--disable-background-networking", "--disable-gpu", "--no-proxy-server"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=flags) as launched,
    ):
        yield launched


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = scripted.convert(tmp_path_factory.mktemp("page"), SCRIPTS, THINKING, context=CONTEXT)
    with serving.serve(path, "--name", "owner/scripted") as started:
        yield started


@contextlib.contextmanager
def visit(browser, server, *scripts):
    """A new phone-sized profile. The page must not throw, break its CSP or reach elsewhere."""
    origin, urls, faults = f"http://127.0.0.1:{server.port}/", [], []
    with browser.new_context(viewport={"width": 360, "height": 740}) as profile:
        profile.set_default_timeout(60_000)
        profile.on("request", lambda request: urls.append(request.url))
        profile.on("weberror", lambda fault: faults.append(fault.error))
        profile.expose_function("report", lambda directive: faults.append(directive))
        profile.add_init_script(
            "addEventListener('securitypolicyviolation', e => report(e.violatedDirective))"
        )
        for script in scripts:
            profile.add_init_script(script)
        page = profile.new_page()
        page.on("dialog", lambda question: question.accept())
        page.goto(origin)
        yield page
    assert not faults
    assert set(urls) <= {origin, f"{origin}v1/models", f"{origin}v1/chat/completions"}


@pytest.fixture
def page(browser, server):
    with visit(browser, server, SLOW_NETWORK) as opened:
        expect(opened.get_by_role("heading", level=1)).to_have_text("scripted")
        yield opened


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def draft(page):
    return page.get_by_role("textbox", name="Message")


def send(page, text, hold_after=None):
    """Returns the request's body. Without `hold_after`, it waits for the answer to end."""
    page.evaluate("tokens => { window.holdAfter = tokens ?? undefined; }", hold_after)
    draft(page).fill(text)
    with page.expect_request("**/chat/completions") as sent:
        draft(page).press("Enter")
    if hold_after is None:
        expect(button(page, "Send")).to_be_visible()
    return sent.value.post_data_json


def delete(page, title):
    button(page, "Conversations").click()
    button(page, f"Delete: {title}").click()
    page.keyboard.press("Escape")


def test_an_answer_streams_with_its_reasoning_folded_and_live_meters(page):
    expect(page.locator("#meters")).not_to_contain_text(re.compile(r"\d"))
    send(page, "Why?", hold_after=IN_REASONING)
    expect(page.locator("summary")).to_have_text("Thinking…")
    expect(page.locator("#speed")).to_have_text(re.compile(r"[\d.]+ tok/s"))
    expect(page.locator("#memory")).to_have_text(re.compile(r"[1-9]\d* .*iB"))
    expect(page.locator("#flash")).to_have_text("0 MiB")
    reasoning = page.locator(".reasoning")
    expect(reasoning).to_be_hidden()
    page.locator("summary").press("Enter")
    assert "" < reasoning.inner_text() < REASONING
    expect(page.locator(".answer")).to_be_empty()

    page.evaluate("release()")
    expect(button(page, "Send")).to_be_visible()
    assert reasoning.inner_text() == REASONING
    assert page.get_by_role("status").text_content() == ANSWER
    assert send(page, "And?")["messages"] == [
        {"role": "user", "content": "Why?"},
        {"role": "assistant", "content": ANSWER, "reasoning_content": REASONING},
        {"role": "user", "content": "And?"},
    ]


def test_markup_stays_text(page):
    send(page, MARKUP)
    blocks = page.locator(".answer *").evaluate_all(
        "nodes => nodes.map(node => [node.localName, node.textContent])"
    )
    assert blocks == [
        ["p", "Café ☕ is hot and a<b."],
        ["strong", "hot"],
        ["code", "a<b"],
        ["p", MARKUP],
        ["ol", "onetwo"],
        ["li", "one"],
        ["li", "two"],
        ["pre", "<i>**x**"],
    ]
    expect(page.locator(".answer li").first).to_have_attribute("value", "3")
    button(page, "Conversations").click()
    expect(page.locator(".prompt, .title")).to_have_text([MARKUP, MARKUP])
    expect(page.locator("img, b")).to_have_count(0)
    assert page.evaluate("window.ran") is None
    assert page.evaluate("[document.body, scroller].every(box => box.scrollWidth <= innerWidth)")


def test_the_policy_allows_only_the_pages_own_code(server):
    policy = server.fetch(method="GET", route="/").getheader("content-security-policy")
    sources = dict(directive.split(" ", 1) for directive in policy.split("; "))
    assert (sources["default-src"], sources["connect-src"]) == ("'none'", "'self'")
    assert re.fullmatch(r"'sha256-\S+'", sources["script-src"])


@pytest.mark.parametrize("cause", ["stop", "reload", "network"])
def test_an_answer_that_is_cut_short_is_kept(page, cause):
    send(page, "Why?", hold_after=IN_ANSWER)
    expect(page.locator(".answer")).to_contain_text("Café")
    if cause == "stop":
        button(page, "Stop").click()
        expect(button(page, "Send")).to_be_visible()
    elif cause == "network":
        page.evaluate("stream.close()")
        expect(page.get_by_role("alert")).to_contain_text("The connection to the server failed")
    page.reload()
    expect(page.locator("article small")).to_contain_text(
        "Stopped" if cause == "stop" else "Interrupted"
    )
    assert "Café" < send(page, "Go on.")["messages"][1]["content"] < ANSWER


def test_thinking_can_be_stopped_and_turned_off(page):
    assert send(page, "Why?", hold_after=IN_REASONING)["think"] is True
    expect(page.locator("summary")).to_be_visible()
    draft(page).press("Escape")
    page.get_by_role("switch", name="Think").click()
    page.reload()
    expect(page.get_by_role("switch", name="Think")).not_to_be_checked()
    assert send(page, "Briefly.")["messages"] == [{"role": "user", "content": "Why?\n\nBriefly."}]
    expect(page.locator(".answer").last).to_have_text("At once.")
    expect(page.locator("summary").last).to_be_hidden()


def test_conversations_are_listed_reopened_and_deleted(page):
    send(page, "First")
    button(page, "New conversation").click()
    assert len(send(page, "Second", hold_after=IN_REASONING)["messages"]) == 1
    button(page, "Conversations").click()
    expect(page.locator(".title")).to_have_text(["Second", "First"])
    button(page, "First").click()
    expect(page.locator(".prompt")).to_have_text(["First"])
    delete(page, "Second")  # Its answer is still arriving.
    expect(button(page, "Send")).to_be_visible()

    draft(page).fill("Unsent")
    page.reload()
    expect(page.locator(".prompt")).to_have_text(["First"])
    expect(draft(page)).to_have_value("Unsent")
    button(page, "Conversations").click()
    expect(page.locator(".title")).to_have_text(["First"])


def test_an_overflow_gives_the_message_back(page):
    send(page, "Why?")
    send(page, "0" * CONTEXT)
    expect(page.get_by_role("alert")).to_contain_text(f"the context holds {CONTEXT}")
    expect(draft(page)).to_have_value("0" * CONTEXT)
    expect(page.locator(".prompt")).to_have_text(["Why?"])
    assert len(send(page, "Less")["messages"]) == 3
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_full_storage_is_reported_until_there_is_room(page):
    send(page, "Older and longer")
    page.evaluate("""() => {
      for (let size = 1 << 22; size; size >>= 1)
        try { localStorage.setItem(size, "x".repeat(size)); } catch {}
    }""")
    button(page, "New conversation").click()
    page.get_by_role("switch", name="Think").click()
    send(page, "New")
    expect(page.get_by_role("alert")).to_contain_text("not being saved")
    delete(page, "Older and longer")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.reload()
    expect(page.locator(".answer")).to_have_text("At once.")


def test_it_chats_with_storage_turned_off(browser, server):
    refusal = "Object.defineProperty(window, 'localStorage', { get() { throw new Error('off'); } })"
    with visit(browser, server, refusal) as page:
        send(page, "Why?")
        assert len(send(page, "And?")["messages"]) == 3
        expect(page.get_by_role("alert")).to_contain_text("not being saved")


def test_it_asks_for_the_key_and_stopping_ends_the_servers_work(browser, slow_files):
    path, plan = slow_files
    flags = ["--plan", plan, "--kernels", "scalar", "--api-key", "secret"]
    with serving.serve(path, *flags, key="secret") as server, visit(browser, server) as page:
        key = page.get_by_label("API key", exact=True)
        key.fill("wrong ☕")
        key.press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text("refused that key")
        key.fill("secret")
        key.press("Enter")
        page.reload()
        expect(page.get_by_text("The context holds 30,000 tokens.")).to_be_visible()
        expect(page.get_by_role("switch")).to_have_count(0)

        endless = "0" * 29_000  # This prompt would take many minutes.
        assert "think" not in send(page, endless, hold_after=0)
        server.wait_for(1)
        button(page, "Stop").click()
        server.wait_for(0)
        expect(draft(page)).to_have_value(endless)
