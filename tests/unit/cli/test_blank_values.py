"""A blank flag or variable is a mistake in a script, and must not pass for a choice."""

import pytest
from typer.testing import CliRunner

from layerline.errors import LayerlineError
from layerline_cli.app import app
from layerline_cli.local.config import read_config

OPERATOR = "operator --operator-image a --shard-image b"
OPTIONS = {
    "serve m.gguf": "api-keys state-key-file host cors-origin allowed-host digest credentials distributed",
    "coordinator": "api-keys state-key-file state-file tls-dir host",
    "shard": "tls-dir host cache-dir cache-size",
    "plan m.gguf": "endpoint draft-digest tokenizer chat-template",
    OPERATOR: "namespace",
}
CASES = [(command, name) for command, names in OPTIONS.items() for name in names.split()]


class StartedError(Exception):
    """The command got past its flags."""


@pytest.fixture(autouse=True)
def nothing_starts(monkeypatch):
    def start(*_):
        raise StartedError

    monkeypatch.setattr("typer.core.TyperCommand.invoke", start)


def invoke(command, *words, **variables):
    return CliRunner().invoke(app, [*command.split(), *words], env=variables, catch_exceptions=False)


@pytest.mark.parametrize("command,name", CASES)
def test_a_blank_is_refused_by_name(command, name):
    variable = f"LAYERLINE_{name.upper().replace('-', '_')}"
    for blank in ("", " \t"):
        for words in ([f"--{name}", blank], [f"--{name}={blank}"]):
            with pytest.raises(LayerlineError, match=f"--{name} is empty"):
                invoke(command, *words)
        with pytest.raises(LayerlineError, match=f"{variable} is empty"):
            invoke(command, **{variable: blank})


@pytest.mark.parametrize(
    "words,named",
    [(["run", "m", "--save-state", ""], "--save-state"), (["certificates", ""], "FOLDER")],
)
def test_a_blank_path_is_not_the_current_folder(words, named):
    with pytest.raises(LayerlineError, match=f"{named} is empty"):
        invoke("", *words)


@pytest.mark.parametrize("name", ["SOURCE_HOSTS", "IMAGES", "POD_TEMPLATE_FIELDS"])
def test_a_blank_variable_lifts_no_restriction(name):
    with pytest.raises(LayerlineError, match="is empty"):
        invoke(OPERATOR, **{f"LAYERLINE_{name}": ""})


def test_blanks_that_mean_something_or_count_for_nothing_pass():
    for command, words, variables in [
        (OPERATOR, ["--source-hosts=", "--images=", "--pod-template-fields="], {}),  # as the chart writes []
        ("run m.gguf", ["-p", "", "--system", ""], {"LAYERLINE_THREADS": "", "LAYERLINE_API_KEYS": ""}),
        ("serve m.gguf", ["--api-keys", "keys"], {"LAYERLINE_API_KEYS": ""}),
    ]:
        with pytest.raises(StartedError):
            invoke(command, *words, **variables)
    assert invoke("serve --help", LAYERLINE_API_KEYS="").exit_code == 0


def test_a_blank_tls_dir_in_the_cluster_file_is_refused(tmp_path):
    (tmp_path / "c.toml").write_text('tls_dir = " "\n[[shards]]\nname = "a"\naddress = "127.0.0.1:1"')
    with pytest.raises(LayerlineError, match="tls_dir: it is empty"):
        read_config("m.gguf", tmp_path / "c.toml")
