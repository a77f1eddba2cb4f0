"""The page, in headless Chromium, against real shards behind an API key."""

import json
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from support.processes import eventually, serving, shard_processes
from support.range_server import range_server
from support.reciters import write_reciter
from support.requirements import missing
from support.tiny import TEMPLATE

KEY = "key-twö"
NAME = "<img src=x onerror=document.title=1>&amp;"
PIECES = ["<script>document.title=2", "</script>", "<b>bold</b>\n", " &lt; ü"]
# Chromium must call nobody, and can resolve no name if it tries.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
TIMEOUT_MS = 90_000  # for a hang, not a claim about speed


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or missing("Chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def page(browser):
    """It fails the test if a script throws, or if the policy had to block something."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(TIMEOUT_MS)
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
    yield page
    page.close()
    assert faults == []


def say(page, text):
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.get_by_label("Message").press("Enter")
    return json.loads(sent.value.post_data)["messages"]


def test_it_asks_for_the_key_and_shows_markup_as_text(page, tmp_path):
    model = write_reciter(tmp_path / f"{NAME}.gguf", TEMPLATE, [*PIECES, "<eos>"], controls=["<eos>"])
    (tmp_path / "keys").write_text(KEY)
    with serving(model, "--api-keys", tmp_path / "keys", "--max-total-tokens", 256) as server:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        policy = page.goto(server.url).headers["content-security-policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy
        assert httpx.post(server.url, json={"inputs": "a"}, trust_env=False).status_code == 401

        for complaint, key in [("needs an API key", "wrong"), ("That key was refused", KEY)]:
            expect(page.get_by_role("alert")).to_contain_text(complaint)
            expect(page.locator("#shards tr")).to_have_count(0)
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Use key").click()
        expect(page.get_by_role("heading")).to_have_text(NAME)

        say(page, "<i>hi</i>")
        expect(page.locator(".note")).to_contain_text("tokens in")
        assert page.locator(".assistant").text_content() == "".join(PIECES)
        assert page.locator(".user").text_content() == "<i>hi</i>"
        assert page.locator("body :is(img, b, i), main script").count() == 0
        assert page.title() == f"{NAME} · layerline"

        say(page, "long " * 100)
        expect(page.locator(".error")).to_contain_text("256")
        # The question that failed is not sent again.
        assert [m["content"] for m in say(page, "more")] == ["<i>hi</i>", "".join(PIECES), "more"]
        expect(page.locator(".note").nth(1)).to_contain_text("tokens in")
        page.get_by_role("button", name="Clear").click()
        assert [m["content"] for m in say(page, "anew")] == ["anew"]
        assert {url.removeprefix(server.url) for url in requested} == {
            "/",
            "/v1/cluster",
            "/v1/chat/completions",
        }
    expect(page.get_by_role("status")).to_have_text("Unreachable")


def test_it_follows_the_pipeline_through_the_loss_of_a_shard(page, tiny_model, tmp_path):
    def row(name):
        return page.locator("#shards tr", has_text=name)

    with shard_processes(2) as ((first, first_address), (second, second_address)):
        (tmp_path / "c.toml").write_text(
            f'[[shards]]\nname = "left"\naddress = "{first_address}"\n'
            f'[[shards]]\nname = "right"\naddress = "{second_address}"\n'
        )
        with serving(tiny_model, "--distributed", tmp_path / "c.toml", "--max-total-tokens", 64) as server:
            page.goto(server.url)
            expect(page.get_by_role("status")).to_have_text("Serving")
            stages = [shard for shard in server.cluster()["shards"] if shard["layers"]]
            expect(page.locator("#pipeline path")).to_have_count(len(stages))
            expect(page.get_by_label("API key")).to_be_hidden()
            victim = stages[0]["name"]
            survivor, doomed, last = ("right", first, second) if victim == "left" else ("left", second, first)

            doomed.kill()
            expect(row(victim)).to_contain_text("Lost")
            expect(page.locator("#pipeline path")).to_have_text([f"{survivor}: 0\u20135"])
            expect(page.locator("dt:text('Recoveries') + dd")).to_have_text("1")
            say(page, "still there?")
            expect(page.locator(".note")).to_contain_text(" in ")
            expect(row(survivor)).to_contain_text(" ms")
            eventually(lambda: f"{victim} does not answer" in server.process.log())
            cluster = server.cluster()
            assert (cluster["phase"], cluster["problem"]["reason"]) == ("Serving", "ShardLost")
            assert [shard["name"] for shard in cluster["shards"] if shard["lost"]] == [victim]
            expect(row(victim)).to_contain_text("Lost")
            expect(page.get_by_role("alert")).to_contain_text(victim)

            last.kill()
            expect(page.get_by_role("status")).to_have_text("Interrupted")
            expect(page.locator("#pipeline path.lost")).to_have_count(1)
            expect(page.get_by_role("alert")).to_contain_text(survivor)
            page.get_by_role("button", name="Clear").click()
            say(page, "and now?")
            page.get_by_role("button", name="Stop").click()
            expect(page.locator(".note").last).to_have_text("Stopped")


@pytest.fixture(scope="module")
def reciting(tmp_path_factory):
    """It answers every question with the same 12 tokens, in a context that holds about two turns."""
    pieces = [f" w{number}" for number in range(12)]
    path = tmp_path_factory.mktemp("reciter") / f"{'a-long-name-' * 6}.gguf"
    model = write_reciter(path, TEMPLATE, [*pieces, "<eos>"], controls=["<eos>"])
    with serving(model, "--max-total-tokens", 256) as server:
        # A shard's state is that of its last heartbeat, and the tests freeze it.
        eventually(lambda: (server.cluster()["shards"][0]["state"] or {}).get("phase") == "Serving")
        yield server


def answer_in_its_place(page, server, path, status=200, **changes):
    """Has the browser get an altered reply, for a state that a real server passes through too quickly."""
    body = server.get(path).json() | changes
    page.route(f"**{path}", lambda route: route.fulfill(status=status, json=body))


def test_a_double_click_on_send_cancels_nothing(page, reciting):
    held = []
    page.goto(reciting.url)
    page.route("**/v1/chat/completions", lambda route: held.append(route))
    page.get_by_label("Message").fill("hello")
    page.get_by_role("button", name="Send").dblclick(delay=50)
    assert page.get_by_role("button", name="Stop").is_visible() and len(held) == 1
    held[0].continue_()
    expect(page.locator(".note")).to_contain_text("tokens in")


def test_a_cut_off_answer_says_so_and_a_full_chat_goes_on(page, reciting):
    def note_after(text):
        say(page, text)
        expect(page.get_by_role("button", name="Stop")).to_be_hidden()
        return page.locator(".note, .error").last.text_content()

    page.goto(reciting.url)
    probe = {"messages": [{"role": "user", "content": "x"}], "max_tokens": 1}
    room = 256 - reciting.post("/v1/chat/completions", json=probe).json()["usage"]["prompt_tokens"]
    assert "Cut off" in note_after("x" * (room - 3))
    note = note_after("second")
    assert "oldest 2 messages were left out" in note and "Cut off" not in note
    assert [message["content"] for message in say(page, "third")][::2] == ["second", "third"]


def test_an_error_is_explained_and_gives_the_question_back(page, reciting):
    page.goto(reciting.url)
    box, started = page.get_by_label("Message"), 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    for count, (reply, told) in enumerate(
        [
            (lambda route: route.abort(), "connection to the server was lost"),
            (lambda route: route.fulfill(status=502, body="<html>"), "could not answer. Its status was 502"),
            (lambda route: route.fulfill(status=429, json={}), "The server is busy"),
            (lambda route: route.fulfill(body=started), "Cut off. The connection"),
        ]
    ):
        page.route("**/v1/chat/completions", reply, times=1)
        assert len(say(page, f"question {count}")) == 1
        expect(page.locator(".error")).to_have_count(count + 1)
        assert told in page.locator(".error").last.text_content() and box.input_value() == f"question {count}"
    say(page, "long" * 999)
    expect(page.locator(".error").nth(4)).to_contain_text("Shorten this message")
    assert box.input_value() == "long" * 999 and "character" not in page.locator(".error").last.text_content()


def test_a_locked_page_looks_again_and_leaves_the_focus_alone(page, reciting):
    page.goto(reciting.url)
    expect(page.get_by_role("status")).to_have_text("Serving")
    page.get_by_label("Message").focus()
    answer_in_its_place(page, reciting, "/v1/cluster", 401)
    expect(page.get_by_label("API key")).to_be_visible()
    page.keyboard.type("typed on")
    assert page.get_by_label("Message").input_value() == "typed on"
    page.unroute("**/v1/cluster")
    expect(page.get_by_role("status")).to_have_text("Serving")
    expect(page.get_by_label("API key")).to_be_hidden()


@pytest.mark.parametrize("own,sent", [({}, 0.7), ({"temperature": 0}, 0)])
def test_it_keeps_the_models_own_temperature(page, reciting, own, sent):
    assert reciting.cluster()["default_sampling"] == {}
    answer_in_its_place(page, reciting, "/v1/cluster", default_sampling=own)
    page.goto(reciting.url)
    expect(page.get_by_role("status")).to_have_text("Serving")
    with page.expect_request("**/v1/chat/completions") as request:
        say(page, "hello")
    assert request.value.post_data_json["temperature"] == sent


def test_it_says_that_a_server_is_starting(page, reciting):
    answer_in_its_place(page, reciting, "/v1/cluster", phase="Idle", model=None, shards=[])
    page.goto(reciting.url)
    expect(page.get_by_role("status")).not_to_have_text("Connecting")
    assert page.get_by_role("status").text_content() == "Starting"


@pytest.mark.parametrize("width", [320, pytest.param(390, marks=pytest.mark.long)])
def test_the_state_and_the_status_are_on_a_small_screen(page, reciting, width):
    def is_on_screen(locator):
        box = locator.bounding_box()
        return box["x"] >= 0 and box["x"] + box["width"] <= width and 0 <= box["y"] <= 640 - box["height"]

    (shard,) = reciting.cluster()["shards"]
    answer_in_its_place(
        page, reciting, "/v1/cluster", shards=[shard | {"name": "llama-70b-large-gpus-qgmzd/1"}]
    )
    page.set_viewport_size({"width": width, "height": 640})
    page.goto(reciting.url)
    state = page.locator("#shards td:last-child")
    expect(state).to_have_text("Serving")
    page.locator("#cluster").evaluate("node => node.scrollTo(0, 9999)")
    page.evaluate("scrollTo(0, 200)")
    assert is_on_screen(state) and page.locator("#cluster").evaluate("n => n.scrollWidth <= n.clientWidth")
    page.evaluate("scrollTo(0, 9999)")
    assert is_on_screen(page.get_by_role("status")) and is_on_screen(page.get_by_label("Message"))


def test_another_sites_page_gets_nothing_done(browser, reciting, tmp_path):
    with range_server(tmp_path) as site, browser.new_page() as page:
        site.intercept = lambda handler: handler.answer(200, b"<html>", Content_Type="text/html")
        page.goto(site.url)
        post = "url => fetch(url, {method: 'POST', mode: 'no-cors', body: '{\"prompt\": \"a\"}'})"
        with page.expect_response("**/v1/completions") as reply:
            page.evaluate(post, f"{reciting.url}/v1/completions")
        assert reply.value.status == 403
