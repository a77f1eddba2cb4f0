"""Writes the files of `--dump-logits` and `--dump-logprobs` as the tokens come."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, Self

from numpy.lib import format as npy

from layerline_cli.commands.output_files import replacing
from layerline_coordinator.interface.engine_client import OutputStream
from layerline_coordinator.interface.outputs import TokenOutput

_VERSION = 1
_LOGIT_BYTES = 4


class LogitDumps(ExitStack):
    """Holds one completion's dump files open. They replace older ones only if it ends without an error."""

    def __init__(self, logits: Path | None, logprobs: Path | None) -> None:
        super().__init__()
        self._paths = logits, logprobs

    def __enter__(self) -> Self:
        with ExitStack() as files:
            self._logits, self._logprobs = (
                files.enter_context(replacing(p)) if p else None for p in self._paths
            )
            self.push(files.pop_all())
        return self

    def add(self, stream: OutputStream, output: TokenOutput) -> None:
        if self._logits:
            _add_logits(self._logits, output)
        if self._logprobs:
            self._logprobs.write(_logprobs(stream, output).encode())


def _add_logits(file: BinaryIO, output: TokenOutput) -> None:
    """Appends a row and rewrites the header, which NumPy pads so that the count of rows may grow."""
    shape = output.choice.num_output_tokens, len(output.logits) // _LOGIT_BYTES
    file.seek(0)
    npy.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    file.seek(0, 2)
    file.write(output.logits)


def _logprobs(stream: OutputStream, output: TokenOutput) -> str:
    """Returns one token's JSON, with the document's opening before the first and its end after the last."""

    def listed(token: int, logprob: float) -> dict[str, Any]:
        return {
            "id": token,
            "text": stream.token_names[token].spelling.decode(errors="replace"),
            "logprob": logprob,
        }

    score, choice = output.score, output.choice
    assert score
    step = listed(output.token_id, score.logprob) | {
        "top": list(map(listed, score.top_tokens, score.top_logprobs))
    }
    before = ","
    if choice.num_output_tokens == 1:
        head = {
            "version": _VERSION,
            "model": stream.model.name,
            "seed": choice.seed,
            "prompt": choice.prompt_token_ids,
        }
        before = json.dumps(head | {"steps": []}).removesuffix("]}")
    return f"{before}\n{json.dumps(step)}" + "\n]}\n" * bool(output.finish_reason)
