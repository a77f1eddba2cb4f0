"""`chat`, which talks to the model through its Service."""

import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

import httpx

from layerline.errors import UNREACHABLE, LayerlineError
from layerline.rpc.ports import HTTP_PORT
from layerline_cli.plugin.resource import Document, Resource
from layerline_cli.plugin.terminal import escape_controls

# A stream that waits gets a comment every few seconds, so a long silence is a dead connection.
_SILENCE_SECONDS = 120.0
_TEMPERATURE = 0.7
_EVENT = b"data: "


@dataclass(frozen=True)
class ChatOptions:
    """The key, system prompt and sampling parameters that go with every request of a chat."""

    api_key: str
    system: str | None
    parameters: Document

    @property
    def headers(self) -> dict[bytes, bytes]:
        return {b"Authorization": f"Bearer {self.api_key}".encode()} if self.api_key else {}


def converse(resource: Resource, prompt: str | None, options: ChatOptions) -> None:
    if not options.api_key.isprintable():
        raise LayerlineError("InvalidRequest", "the API key must be one line of text")
    if resource.condition("Available").get("status", "False") == "False":
        why = resource.trouble or resource.condition("Available")["message"]
        raise LayerlineError("Unavailable", f"{resource.name} does not serve ({why})")
    messages = [{"role": "system", "content": options.system}] if options.system else []
    for text in _typed_lines() if prompt is None else [prompt]:
        messages.append({"role": "user", "content": text})
        # Each turn forwards the port anew, since a forward ends with its pod and a chat may outlast that.
        with resource.kubectl.forwarded(f"service/{resource.name}", HTTP_PORT) as url:
            messages.append(
                {
                    "role": "assistant",
                    "content": print_completion(url, messages, with_default_temperature(url, options)),
                }
            )


def with_default_temperature(url: str, options: ChatOptions) -> ChatOptions:
    """Adds a temperature that suits a chat, unless the user or the model's file has chosen one."""
    if "temperature" in options.parameters:
        return options
    # Whatever makes this fail makes the question fail too, which then says why.
    with contextlib.suppress(httpx.HTTPError, ValueError, LookupError):
        models = httpx.get(
            f"{url}/v1/models", headers=options.headers, timeout=_SILENCE_SECONDS, trust_env=False
        )
        if "temperature" in models.json()["data"][0]["default_sampling"]:
            return options
    return replace(options, parameters=options.parameters | {"temperature": _TEMPERATURE})


def print_completion(url: str, messages: list[dict[str, str]], options: ChatOptions) -> str:
    """Prints the completion as it comes, with any reasoning on standard error, and returns its content."""
    texts: list[str] = []
    reasoning = is_cut_off = False
    try:
        for choice in _choices(url, messages, options):
            delta, is_cut_off = choice["delta"], choice.get("finish_reason") == "length"
            if thought := delta.get("reasoning_content"):
                reasoning = True
                print(escape_controls(thought), end="", file=sys.stderr, flush=True)
            if text := delta.get("content"):
                if reasoning:
                    reasoning = False
                    print(file=sys.stderr, flush=True)
                texts.append(text)
                # A pipe or a file gets the text as it is, because there it is data.
                print(escape_controls(text) if sys.stdout.isatty() else text, end="", flush=True)
    except httpx.HTTPError as error:
        raise LayerlineError(UNREACHABLE, f"lost the connection to the coordinator: {error}") from None
    finally:
        if texts or reasoning:
            print(flush=True)
    if is_cut_off:
        print("the answer was cut off, by --max-tokens or the context", file=sys.stderr)
    return "".join(texts)


def _choices(url: str, messages: list[dict[str, str]], options: ChatOptions) -> Iterator[Document]:
    """Yields the choices of each streamed chunk. Raises if the request fails or the stream is cut."""
    with httpx.stream(
        "POST",
        f"{url}/v1/chat/completions",
        content=json.dumps(options.parameters | {"messages": messages, "stream": True}),
        headers=options.headers,
        timeout=_SILENCE_SECONDS,
        trust_env=False,
    ) as reply:
        if reply.status_code == httpx.codes.UNAUTHORIZED:
            why = "the API key was refused" if options.api_key else "this model needs an API key"
            raise LayerlineError("Unauthorized", f"{why}; set LAYERLINE_API_KEY or --api-key")
        if not reply.is_success:
            raise _refusal(reply.read(), f"the coordinator answered {reply.status_code}")
        for data in _events(reply):
            if data == b"[DONE]":
                return
            if "error" in (event := json.loads(data)):
                raise _refusal(data, "the answer failed")
            yield from event["choices"]
    raise LayerlineError(UNREACHABLE, "the connection ended before the answer did")


def _events(reply: httpx.Response) -> Iterator[bytes]:
    rest = b""
    for chunk in reply.iter_bytes():  # httpx's own lines also end at U+2028, which a completion may hold.
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line.removeprefix(_EVENT) for line in lines if line.startswith(_EVENT))


def _refusal(body: bytes, otherwise: str) -> LayerlineError:
    try:
        return LayerlineError("Refused", str(json.loads(body)["error"]["message"]))
    except (ValueError, LookupError, TypeError):
        return LayerlineError("Refused", otherwise)


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        try:
            text = line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise LayerlineError("InvalidRequest", "standard input is not UTF-8") from None
        if text.strip():
            yield text
