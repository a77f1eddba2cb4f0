"""What `layerline run` is asked to do, checked before any model is loaded."""

import os
from dataclasses import dataclass
from pathlib import Path

from layerline.errors import LayerlineError


@dataclass(frozen=True)
class RunScript:
    """The arguments of `layerline run` that say what to ask and which files to read and write."""

    prompt: str | None
    raw: bool
    system: str | None
    think: bool | None
    load_state: Path | None
    save_state: Path | None
    dump_logits: Path | None
    dump_logprobs: Path | None

    @property
    def reasoning_effort(self) -> str | None:
        return None if self.think is None else "medium" if self.think else "none"

    @property
    def outputs(self) -> list[Path]:
        return [path for path in (self.save_state, self.dump_logits, self.dump_logprobs) if path]

    def check(self, *, top_k_given: bool) -> None:
        """Raises `InvalidSpec` for the first combination of flags that makes no sense."""
        require_utf8(self.prompt or "", "the prompt")
        require_utf8(self.system or "", "--system")
        written = [os.path.realpath(path) for path in self.outputs]
        dumps, loaded = self.dump_logits or self.dump_logprobs, self.load_state
        faults = {
            "--system and --think need the chat template, which --raw skips": self.raw
            and (self.system is not None or self.think is not None),
            "--system cannot change a conversation from --load-state": loaded and self.system is not None,
            "--dump-logits and --dump-logprobs describe one answer, so they need -p": dumps
            and self.prompt is None,
            "--logprobs-top-k needs --dump-logprobs": top_k_given and not self.dump_logprobs,
            "two of the files to write are the same": len(set(written)) < len(written),
            f"cannot read {loaded}: there is no such file": loaded and not loaded.exists(),
        }
        for message, found in faults.items():
            if found:
                raise LayerlineError("InvalidSpec", message)


def require_utf8(text: str, origin: str) -> str:
    """Returns the text, or raises if it has surrogates, as which Python hands on undecodable bytes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise LayerlineError("InvalidRequest", f"{origin} is not UTF-8 text; save it as UTF-8") from None
    return text
