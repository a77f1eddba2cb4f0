"""Turns generated tokens into text that is safe to send."""

import codecs
from collections.abc import Collection

from layerline_coordinator.tokenizer.stop_strings import StopConditions, StopScanner
from layerline_coordinator.tokenizer.token_table import TokenTable


class IncrementalDetokenizer:
    """Decodes a completion token by token, and finds its stops.

    It holds back half a UTF-8 character, and whatever may turn out to start a stop string.
    """

    def __init__(
        self,
        tokenizer: TokenTable,
        stops: StopConditions | None = None,
        *,
        strip_leading_space: bool,
        markers: Collection[str] = (),
    ) -> None:
        """`markers` are the control tokens to spell out. The stops `in_content` are left to the caller."""
        self._token_bytes = tokenizer.token_bytes
        self._markers = {tokenizer.controls[name]: name.encode() for name in markers}
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self._stops = stops or StopConditions()
        self._scanner = StopScanner(self._stops.anywhere, kept=self._stops.kept)
        self._strip_space = strip_leading_space and tokenizer.adds_space_prefix
        self._met_stop_token = False

    @property
    def stopped(self) -> bool:
        return self._met_stop_token or self._scanner.stopped

    def push(self, token_id: int) -> str:
        """Takes the next token, and returns the text that has become safe to send."""
        if token_id in self._stops.token_ids:
            self._met_stop_token = True
            if not self._stops.kept:
                return ""
        piece = self._token_bytes(token_id) or self._markers.get(token_id, b"")
        if self._strip_space and piece:
            piece = piece.removeprefix(b" ")
            self._strip_space = False
        return self._scanner.push(self._decode(piece) if piece else self._stops.stand_ins.get(token_id, ""))

    def flush(self) -> str:
        """Returns what is still held when generation ends. Half a character becomes U+FFFD."""
        return self._scanner.push(self._decode(b"", final=True)) + self._scanner.flush()
