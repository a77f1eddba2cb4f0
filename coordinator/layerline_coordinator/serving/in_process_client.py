"""The `EngineClient` through which a coordinator's own HTTP API calls it."""

from functools import partial

from layerline.errors import LayerlineError
from layerline.protocol.api_settings import ApiSettings
from layerline_coordinator.interface.chat import Chat
from layerline_coordinator.interface.engine_client import EngineClient, OutputStream
from layerline_coordinator.interface.outputs import ModelInfo, TokenizedText
from layerline_coordinator.interface.request import InferenceRequest
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.serving.input_processor import overlong_suffix_length, render, run_tokenizer
from layerline_coordinator.serving.request_stream import RequestStream
from layerline_coordinator.tokenizer.token_table import PromptText

# Even a text that is longer than the context is tokenized, so that a client can learn by how much.
_MIN_TOKENIZE_LIMIT = 100_000


class InProcessClient(EngineClient):
    """Calls a coordinator in the same process. It keeps no state, so any number may share one."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    @property
    def settings(self) -> ApiSettings:
        return self._coordinator.settings

    @property
    def is_draining(self) -> bool:
        return self._coordinator.traffic.draining

    @property
    def num_reserved_completions(self) -> int:
        return self._coordinator.traffic.num_completions

    def add_reserved_completions(self, change: int) -> None:
        self._coordinator.traffic.num_completions += change

    def model_info(self) -> ModelInfo:
        return self._coordinator.require_served().info()

    def generate(self, request: InferenceRequest) -> OutputStream:
        return RequestStream(self._coordinator, request)

    async def tokenize(self, prompt: str | Chat) -> TokenizedText:
        served = self._coordinator.require_served()
        written = await render(served.model, prompt) if isinstance(prompt, Chat) else PromptText(prompt)
        limit = max(served.context, _MIN_TOKENIZE_LIMIT)
        if await overlong_suffix_length(served, written.text, limit):
            raise LayerlineError("PromptTooLong", f"the text has more than the limit of {limit:,} tokens")
        locate = partial(served.model.tokenizer.locate, literal=written.literal)
        return TokenizedText(written.text, *await run_tokenizer(served, locate, written.text))
