"""What a GGUF's metadata and tensors mean. Each architecture is a short file that lays out its layers."""

from collections.abc import Callable

from layerline.models.architectures import deepseek2, gemma, gpt_oss, llama, phi3, qwen
from layerline.models.features import Activation, KvShape, Routing
from layerline.models.gguf_header import Header
from layerline.models.layer_builder import Builder
from layerline.models.layout import EMBEDDING, OUTPUT_NORM, Architecture
from layerline.models.metadata_reader import ollamas_own, unsupported
from layerline.models.tensor_parallel import part_of

__all__ = [
    "ARCHITECTURES",
    "EMBEDDING",
    "OUTPUT_NORM",
    "Activation",
    "Architecture",
    "KvShape",
    "Routing",
    "part_of",
    "read_architecture",
]

ARCHITECTURES: dict[str, Callable[[Builder], Architecture]] = {
    "llama": llama.llama,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3moe": qwen.qwen3moe,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "phi3": phi3.phi3,
    "gpt-oss": gpt_oss.gpt_oss,
    "deepseek2": deepseek2.deepseek2,
}


def read_architecture(header: Header) -> Architecture:
    name = header.metadata.get("general.architecture")
    if isinstance(name, str) and name == "gptoss":
        raise ollamas_own("gpt-oss")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise unsupported(
            f"the architecture {name!r:.60} is not supported; supported are {', '.join(ARCHITECTURES)}"
        )
    model = Builder(header, name)
    architecture = ARCHITECTURES[name](model)
    model.refuse_the_rest()
    return architecture
