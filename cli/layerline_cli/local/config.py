"""Reads what local mode is to run, from its flags and from cluster.toml."""

import os
import re
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from layerline.control.desired_state import Member
from layerline.errors import LayerlineError
from layerline.planner.candidate import Limits
from layerline.protocol.api_settings import ApiSettings
from layerline.protocol.directive import EngineOptions, Timeouts
from layerline.protocol.plan import DEVICE_SEPARATOR, MAX_SHARDS, RANK_SEPARATOR, LayerRange
from layerline.sources.uri import LocalFile, is_loopback, parse_uri
from layerline_cli.flags import LimitFlags

_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+):(\d{1,5})")
_PLAIN_WORDS = {"extra_forbidden": "unknown key", "missing": "missing key", "string_too_short": "it is empty"}


class _Table(BaseModel):
    """A table of cluster.toml, which refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, allow_inf_nan=False)


class _Shard(_Table):
    """One entry of `[[shards]]`."""

    name: str = Field(min_length=1, max_length=63)
    address: str
    layer_start: int | None = Field(None, ge=0)
    layer_end: int | None = Field(None, ge=0)

    @field_validator("name")
    @classmethod
    def _has_no_separator(cls, name: str) -> str:
        if RANK_SEPARATOR in name or DEVICE_SEPARATOR in name:
            raise ValueError(
                f"{name!r} has a {RANK_SEPARATOR} or a {DEVICE_SEPARATOR}, which mark groups and devices"
            )
        return name

    @field_validator("address")
    @classmethod
    def _is_host_and_port(cls, address: str) -> str:
        match = _ADDRESS.fullmatch(address)
        if not match or not 0 < int(match[2]) < 65536:
            raise ValueError(f"{address!r} is not HOST:PORT")
        return address

    @model_validator(mode="after")
    def _has_both_ends(self) -> Self:
        if (self.layer_start is None) != (self.layer_end is None):
            raise ValueError(f"{self.name} needs both layer_start and layer_end, or neither")
        return self

    def member(self) -> Member:
        pinned = self.layer_start is not None and self.layer_end is not None
        pin = LayerRange(start=self.layer_start or 0, end=self.layer_end or 0) if pinned else None
        return Member(name=self.name, address=self.address, node=self.address.rpartition(":")[0], pin=pin)


class _Timeouts(_Table):
    """The table `[timeouts]`."""

    connect_seconds: float = Field(30.0, gt=0)
    detection_seconds: float = Field(Timeouts().detection_seconds, ge=1)
    hold_seconds: float = Field(Timeouts().hold_seconds, gt=0)


class _ClusterFile(_Table):
    """The whole of cluster.toml."""

    model_path: str | None = None
    tls_dir: str | None = Field(None, min_length=1)
    spares: int = Field(0, ge=0)
    shards: list[_Shard] = Field(min_length=1, max_length=MAX_SHARDS)
    timeouts: _Timeouts = _Timeouts()

    @model_validator(mode="after")
    def _lists_each_shard_once(self) -> Self:
        for key in ("name", "address"):
            ((value, count),) = Counter(getattr(shard, key) for shard in self.shards).most_common(1)
            if count > 1:
                raise ValueError(f"{count} shards have the {key} {value}")
        local = [shard for shard in self.shards if is_loopback(f"http://{shard.address}")]
        if 0 < len(local) < len(self.shards):
            raise ValueError(
                f"shards dial each other, and the others cannot reach {local[0].name} at {local[0].address}"
            )
        return self


@dataclass(frozen=True)
class LocalConfig:
    """The model, the shards and the settings of one run of local mode."""

    model: str
    num_children: int = 0  # This many shard processes are started, spares included.
    devices: Sequence[str] = ("cpu",)  # The children take these in turn.
    remote: tuple[Member, ...] = ()
    spares: int = 0
    timeouts: Timeouts = Timeouts()  # noqa: RUF009  (it is frozen)
    limits: Limits = Limits()  # noqa: RUF009
    engine_options: EngineOptions = EngineOptions()  # noqa: RUF009
    api: ApiSettings = ApiSettings()  # noqa: RUF009
    connect_seconds: float = 120.0
    tls_dir: Path | None = None


def read_text(path: Path, mebibytes: int = 1) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read((mebibytes << 20) + 1)
    except OSError as error:
        raise LayerlineError("InvalidSpec", f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise LayerlineError("InvalidSpec", f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > mebibytes << 20:
        raise LayerlineError("InvalidSpec", f"{path} is longer than the limit of {mebibytes} MiB")
    return text


def syntax_error(file: Path, language: str, problem: str, text: str, line: int | None) -> LayerlineError:
    """Returns an error that quotes the line, so that a tab shows.

    It also points to any no-break space, which may trip the parser only lines later.
    """
    message = f"{file} is not valid {language}: {problem}"
    if line and (found := text.split("\n")[line - 1][:120]):
        message += f"; line {line} is {found!r}"
    if (index := text.find("\xa0")) >= 0:
        message += f"; line {text.count(chr(10), 0, index) + 1} has a no-break space"
    return LayerlineError("InvalidSpec", message)


def read_config(
    model: str | None, file: Path | None, shards: int | None = None, spares: int | None = None
) -> LocalConfig:
    """Returns the config for child shards or, given a cluster.toml, for the shards that it lists."""
    if file is None:
        if not model:
            raise LayerlineError("InvalidSpec", "name a model: a GGUF file or a URI")
        return LocalConfig(model, num_children=(shards or 1) + (spares or 0), spares=spares or 0)
    if shards is not None:
        raise LayerlineError("InvalidSpec", "give either --shards or --distributed, not both")
    cluster = _parse(file)
    if not model:
        if not cluster.model_path:
            raise LayerlineError("InvalidSpec", f"name a model, or set model_path in {file}")
        uri = parse_uri(cluster.model_path)
        model = str(file.parent / uri.path) if isinstance(uri, LocalFile) else cluster.model_path
    spares = cluster.spares if spares is None else spares
    if spares >= len(cluster.shards):
        raise LayerlineError("InvalidSpec", f"{spares} spares leave none of the shards in {file} to serve")
    return LocalConfig(
        model,
        remote=tuple(shard.member() for shard in cluster.shards),
        spares=spares,
        timeouts=Timeouts(**cluster.timeouts.model_dump(exclude={"connect_seconds"})),
        connect_seconds=cluster.timeouts.connect_seconds,
        tls_dir=file.parent / os.path.expanduser(cluster.tls_dir) if cluster.tls_dir else None,  # noqa: PTH111
    )


def limits_from(flags: LimitFlags, threads: int | None = None) -> Limits:
    """Returns limits in which only the flags that were given count as set."""
    given = asdict(flags) | {"threads": threads}
    return Limits(**{name: value for name, value in given.items() if value is not None})


def _parse(file: Path) -> _ClusterFile:
    text = read_text(file)
    try:
        return _ClusterFile.model_validate(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        line = re.search(r"\(at line (\d+)", str(error))
        raise syntax_error(file, "TOML", str(error), text, int(line[1]) if line else None) from None
    except ValidationError as error:
        # A misspelt key says more than the missing one that it causes.
        first = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
        place = " ".join(f"#{part + 1}" if isinstance(part, int) else part for part in first["loc"])
        message = _PLAIN_WORDS.get(first["type"], first["msg"].removeprefix("Value error, "))
        raise LayerlineError("InvalidSpec", ": ".join(filter(None, [str(file), place, message]))) from None
