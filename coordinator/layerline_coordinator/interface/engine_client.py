"""The one interface through which the HTTP API reaches a model."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from layerline.protocol.api_settings import ApiSettings
from layerline_coordinator.interface.chat import Chat
from layerline_coordinator.interface.outputs import Choice, ModelInfo, TokenizedText, TokenName, TokenOutput
from layerline_coordinator.interface.request import InferenceRequest


class OutputStream(Protocol):
    """The outputs of one request, in which the tokens of all its choices are interleaved.

    Call `start`, then `next` while any choice is unfinished, and `close` in any case. Until its first output
    an upgrade may restart the request on another revision, so `model` and `choices` are final only then.
    """

    @property
    def request(self) -> InferenceRequest: ...

    @property
    def model(self) -> ModelInfo:
        """The revision that serves the request. It is known as soon as there are `choices`."""

    @property
    def choices(self) -> Sequence[Choice]:
        """The completions, prompt by prompt, as far as their outputs have been read."""

    @property
    def token_names(self) -> Mapping[int, TokenName]:
        """The name of every token that has been scored so far, of its alternatives, and of scored prompts."""

    @property
    def num_unfinished(self) -> int:
        """How many choices have outputs that are still to be read."""

    @property
    def has_output(self) -> bool:
        """Whether `next` would return at once, as after accepted draft tokens or if the reader is behind."""

    async def start(self) -> None:
        """Tokenizes the prompts and queues their completions. Raises `LayerlineError` to refuse them."""

    async def next(self) -> TokenOutput | None:
        """Returns the next output, or raises the `LayerlineError` that ended the request.

        During a wait it returns None every few seconds, so that the caller can keep its connection alive.
        """

    def close(self) -> None:
        """Aborts the unfinished choices and frees their KV pages."""


class EngineClient(Protocol):
    """Generates and tokenizes for the HTTP API, which needs no tokenizer, template or engine of its own."""

    @property
    def settings(self) -> ApiSettings:
        """The API's limits and options. A new directive may change them between two calls."""

    @property
    def is_draining(self) -> bool:
        """Whether a shutdown or a rollout waits for the present requests to end."""

    @property
    def num_reserved_completions(self) -> int:
        """How many completions admission has let in, over all the applications in front of this engine."""

    def add_reserved_completions(self, change: int) -> None:
        """Records that admission has let completions in or, with a negative `change`, that they ended."""

    def model_info(self) -> ModelInfo:
        """Describes the revision that takes new requests. Raises `Unavailable` if there is none yet."""

    def generate(self, request: InferenceRequest) -> OutputStream:
        """Returns the request's stream, which does nothing until it is started."""

    async def tokenize(self, prompt: str | Chat) -> TokenizedText:
        """Tokenizes a text, or a chat as its template renders it. Raises `PromptTooLong` for a huge one."""
