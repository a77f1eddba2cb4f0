"""`--dump-logits` and `--dump-logprobs`, written as the tokens come."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, Self

from numpy.lib import format as npy

from layerline_cli.commands.run_script import replacing
from layerline_coordinator.serving.model import Model
from layerline_coordinator.serving.request_stream import TokenOutput

_VERSION = 1


class LogitDumps(ExitStack):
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

    def add(self, model: Model, output: TokenOutput) -> None:
        if self._logits:
            _add_logits(self._logits, model, output)
        if self._logprobs:
            self._logprobs.write(_logprobs(model, output).encode())


def _add_logits(file: BinaryIO, model: Model, output: TokenOutput) -> None:
    """NumPy pads its header so that the count of rows may grow."""
    shape = output.choice.length, model.profile.vocabulary
    file.seek(0)
    npy.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    file.seek(0, 2)
    file.write(output.token.logits)


def _logprobs(model: Model, output: TokenOutput) -> str:
    def listed(token: int, logprob: float) -> dict[str, Any]:
        return {
            "id": token,
            "text": model.tokenizer.token_name(token).decode(errors="replace"),
            "logprob": logprob,
        }

    score, choice = output.token.score, output.choice
    assert score
    step = listed(output.token.id, score.logprob) | {
        "top": list(map(listed, score.top_tokens, score.top_logprobs))
    }
    before = ","
    if choice.length == 1:
        head = {"version": _VERSION, "model": model.name, "seed": choice.seed, "prompt": choice.prompt.tokens}
        before = json.dumps(head | {"steps": []}).removesuffix("]}")
    return f"{before}\n{json.dumps(step)}" + "\n]}\n" * bool(output.ending)
