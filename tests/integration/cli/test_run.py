"""`layerline run` and `layerline perplexity`, for checking a model and for saved conversations."""

import json
import re
import subprocess

import numpy as np
import pytest

from support import models, transformers_judge
from support.processes import assert_refused, layerline
from support.reciters import write_reciter
from support.requirements import llama_cpp, public_data
from support.tiny import END, write_tiny_model


@pytest.fixture(scope="module")
def on(shards, tmp_path_factory):
    """The flags for so many of the shards that are running already, which spares starting torch."""

    def flags(count):
        file = tmp_path_factory.mktemp("clusters") / "cluster.toml"
        file.write_text(
            "".join(f'[[shards]]\nname = "s{i}"\naddress = "{shards[i]}"\n' for i in range(count))
        )
        return "--distributed", file

    return flags


def test_dumps_hold_what_transformers_computes(tmp_path, on):
    chat = [{"role": "system", "content": "You are a poet."}, {"role": "user", "content": "The sea?"}]
    files = [
        "--dump-logits",
        tmp_path / "logits",
        "--dump-logprobs",
        tmp_path / "logprobs",
        "--logprobs-top-k",
        3,
    ]
    ran = layerline(
        "run",
        models.converted("135M", "F16"),
        "--system",
        "You are a poet.",
        "-p",
        "The sea?",
        "-n",
        11,
        *files,
    )
    dump, logits = json.loads((tmp_path / "logprobs").read_text()), np.load(tmp_path / "logits")
    answer = [step["id"] for step in dump["steps"]]
    assert dump["prompt"] == transformers_judge.chat_tokens(chat)
    assert ran.stdout == transformers_judge.tokenizer().decode(answer, skip_special_tokens=True) + "\n"
    expected = transformers_judge.logprobs(dump["prompt"] + answer)[len(dump["prompt"]) - 1 : -1]
    assert np.abs(logits - np.logaddexp.reduce(logits, 1, keepdims=True) - expected).mean() < 0.01
    for step, row in zip(dump["steps"], expected, strict=True):
        listed = [step, *step["top"]]
        assert [each["logprob"] for each in listed] == pytest.approx(
            [row[step["id"]], *-np.sort(-row)[:3]], abs=0.05
        )


def test_a_typed_control_token_is_text_in_a_chat_and_in_its_saved_state(tmp_path, on):
    model, dump = write_tiny_model(tmp_path / "m.gguf", layers=1), tmp_path / "dump"
    for flags in (["--save-state", tmp_path / "state"], ["--load-state", tmp_path / "state"]):
        run = layerline(
            "run", model, "-p", "<end>" * 9, "--max-tokens", 1, "--dump-logprobs", dump, *flags, *on(1)
        )
        assert END not in json.loads(dump.read_text())["prompt"]
    assert int(re.search(r"(\d+) cached", run.stderr)[1]) >= 45


def test_reasoning_goes_to_standard_error_and_can_be_switched(tmp_path, on):
    template = (public_data("templates") / "Qwen-Qwen3-0.6B.jinja").read_text()
    model = write_reciter(tmp_path / "m.gguf", template, ["<think>Hmm.</think>", "Yes.", "</s>"], ["</s>"])
    thinking = layerline("run", model, "-p", "Is it?", "--think", *on(1))
    assert thinking.stdout == "Yes.\n" and "Hmm.\n" in thinking.stderr
    layerline("run", model, "-p", "Is it?", "--no-think", *on(1), "--dump-logprobs", tmp_path / "dump")
    lengths = (
        len(json.loads((tmp_path / "dump").read_text())["prompt"]),
        re.search(r"(\d+) tokens in", thinking.stderr),
    )
    assert lengths[0] - int(lengths[1][1]) == len("<think>\n\n</think>\n\n")


def test_the_file_s_temperature_goes_before_the_command_s_default(tmp_path, on):
    model = write_tiny_model(
        tmp_path / "m.gguf", layers=1, edit=lambda writer, _: writer.add_sampling_temp(0)
    )

    def answer(*flags):
        return layerline("run", model, "-p", "Hi", "-n", 20, "--seed", 1, *on(1), *flags).stdout

    assert answer() == answer("--temperature", 0) != answer("--temperature", 0.7)


@pytest.mark.long
def test_a_chat_saved_on_two_shards_goes_on_on_three(tmp_path, on):
    model, state, options = models.converted("135M", "Q8_0"), tmp_path / "chat.state", ["--seed", 1, "-n", 20]
    whole = layerline("run", model, *options, *on(1), input="My name is Ada.\nWhat is my name?\n")
    first = layerline("run", model, *options, *on(2), "-p", "My name is Ada.", "--save-state", state)
    second = layerline("run", model, *options, *on(3), "-p", "What is my name?", "--load-state", state)
    assert first.stdout + second.stdout == whole.stdout
    saved = int(re.search(rb'"tokens":(\d+)', state.read_bytes())[1])
    assert f"({saved} cached)" in second.stderr


def test_raw_text_goes_on_bit_for_bit_and_a_failure_spoils_no_file(tiny_model, tmp_path, on):
    def run(*flags):
        return layerline("run", tiny_model, "--seed", 1, *on(2), *flags)

    state, whole, rest = (tmp_path / name for name in ("state", "whole", "rest"))
    run("--raw", "-p", "Once upon a time", "-n", 12, "--dump-logits", whole)
    run("--raw", "-p", "Once upon a time", "-n", 5, "--save-state", state)
    run("-p", "", "-n", 7, "--load-state", state, "--save-state", state, "--dump-logits", rest)
    assert np.array_equal(np.load(whole)[5:], np.load(rest)) and len(np.load(rest)) == 7

    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    refused = run(
        "-p", "", "--load-state", state, "--save-state", state, "--dump-logits", rest, "--key-type", "f32"
    )
    assert_refused(refused, "differs from this model in its key type")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "flags,named",
    [
        (["--raw", "--system", "x"], "--raw skips"),
        (["--dump-logits", "x"], "need -p"),
        (["-p", "x", "--logprobs-top-k", 2], "needs --dump-logprobs"),
        (["--load-state", "/no/such/file"], "no such file"),
    ],
)
def test_flags_that_could_have_no_effect_are_refused(tiny_model, flags, named):
    assert_refused(layerline("run", tiny_model, *flags), named)


def test_perplexity_is_llama_cpps_however_the_file_was_saved(tmp_path, on):
    model, text = models.quantized("135M", "Q8_0"), "\n".join(transformers_judge.PROSE.splitlines()[:150])
    (tmp_path / "plain").write_text(text)
    (tmp_path / "windows").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    command = [
        llama_cpp("llama-perplexity"),
        "-m",
        model,
        "-f",
        tmp_path / "plain",
        "-c",
        "128",
        "--chunks",
        "5",
    ]
    judge = subprocess.run(command, capture_output=True, text=True, check=True)
    expected = re.search(r"PPL = ([\d.]+) \+/- ([\d.]+)", judge.stdout + judge.stderr).groups()
    ran = layerline("perplexity", model, tmp_path / "windows", "--window", 128, "--chunks", 5, *on(2))
    ours = re.fullmatch(r"perplexity ([\d.]+) \+/- ([\d.]+) over 315 tokens\n", ran.stdout).groups()
    assert list(map(float, ours)) == pytest.approx(list(map(float, expected)), rel=0.02)


def test_a_turn_that_fails_keeps_those_before_it(tiny_model, tmp_path, on):
    flags = ["--max-total-tokens", 64, "-n", 1, "--save-state", tmp_path / "state"]
    ran = layerline("run", tiny_model, *flags, *on(1), input="Hello\n" + "x" * 99 + "\n")
    assert ran.returncode == 1 and b'"content":"Hello"' in (tmp_path / "state").read_bytes()
