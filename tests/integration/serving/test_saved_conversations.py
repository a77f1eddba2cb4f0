"""Saved conversations, between real pipelines of different shapes."""

import random
from pathlib import Path

import pytest

from layerline.errors import LayerlineError
from layerline.protocol.directive import EngineOptions
from layerline_coordinator.interface.chat import Chat
from layerline_coordinator.interface.request import GenerationOptions, InferenceRequest
from layerline_coordinator.serving.input_processor import prepare_prompts
from layerline_coordinator.serving.saved_state import file_format as state_file
from support.pipelines import coordinating, generate, in_tp_groups, plan_for, switch
from support.processes import shard_processes
from support.requirements import public_data
from support.runtime import served_file
from support.saved_files import exported, imported, parsed, version_of
from support.tiny import write_tiny_model

TOKENS = random.Random(0).choices(range(256), k=101)
MORE = [7, 8, 9]


@pytest.fixture(scope="module")
def location(tmp_path_factory):
    with served_file(write_tiny_model(tmp_path_factory.mktemp("states") / "a.gguf", layers=6)) as location:
        yield location


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(state_file, "_BLOCK_BYTES", 4096)  # two pages, so that a layer has several


def with_options(location, **options):
    return location.model_copy(update={"options": location.options.model_copy(update=options)})


def watch_steps(coordinator):
    """The positions that are computed from now on."""
    engine, positions = coordinator.served.engine, []
    send = engine._send

    def watched(step):
        positions.extend(p for span in step.chunks for p in range(span.position, span.position + span.length))
        positions.extend(memoryview(step.decodes.positions).cast("I"))
        send(step)

    engine._send = watched
    return positions


def is_idle(coordinator):
    pages = coordinator.served.engine.scheduler.pages
    return pages.num_free == pages.size and not coordinator.handles


@pytest.mark.parametrize("length", [1, 96, 101])
@pytest.mark.parametrize("kinds", [{}, {"key_type": "bf16", "value_type": "f32", "wire_type": "f16"}])
async def test_saved_on_two_shards_it_goes_on_bit_for_bit_on_three(location, shards, length, kinds):
    location, tokens = with_options(location, **kinds), TOKENS[:length]
    async with coordinating(plan_for(location, shards, [0, 4, 6])) as saving:
        expected = [await generate(saving, prompt, 20) for prompt in (tokens + MORE, tokens)]
        data = await exported(saving, tokens)
        assert is_idle(saving)
    async with coordinating(plan_for(location, shards[::-1], [0, 1, 3, 6])) as loading:
        computed = watch_steps(loading)
        assert (await imported(loading, data)).tokens == tokens and is_idle(loading)
        assert await generate(loading, tokens + MORE, 20, reuse=True) == expected[0]
        assert min(computed) == length
        # With nothing new, the last token is run for its logits.
        loading.served.engine.scheduler.pages.clear_prefix_cache()
        await imported(loading, data)
        computed.clear()
        assert await generate(loading, tokens, 20, reuse=True) == expected[1]
        assert min(computed) == length - 1
        assert await exported(loading, tokens) == data


async def test_quantised_kv_and_tp_groups_take_the_same_file(tmp_path, shards):
    def wider_heads(writer, _):
        for key in ("head_count", "head_count_kv"):
            del writer.kv_data[0][f"llama.attention.{key}"]
        writer.add_head_count(2)
        writer.add_head_count_kv(2)

    def edit(writer, tensors):
        wider_heads(writer, tensors)
        for layer in range(4):
            tensors |= {
                f"blk.{layer}.attn_{role}.weight": tensors[f"blk.{layer}.attn_q.weight"][::-1].copy()
                for role in "kv"
            }

    with served_file(write_tiny_model(tmp_path / "wide.gguf", edit=edit)) as plain:
        alone = with_options(plain, key_type="q8_0", value_type="q4_0")
        async with coordinating(plan_for(alone, shards, [0, 4])) as single:
            expected, data = await generate(single, TOKENS + MORE, 8), await exported(single, TOKENS)
        async with coordinating(plan_for(*in_tp_groups(alone, shards), [0, 4])) as group:
            await imported(group, data)
            # Up to the end of its full pages, this is the KV that came in, divided and put together again.
            again = await exported(group, TOKENS[:96] + MORE)
        async with coordinating(plan_for(alone, shards[1:], [0, 1, 4])) as pair:
            await imported(pair, again)
            assert await generate(pair, TOKENS + MORE, 8, reuse=True) == expected
            assert pair.describe().counters.cached_tokens == 96


async def test_the_file_is_as_described_and_holds_nothing_of_other_requests(location, shards):
    async with coordinating(plan_for(location, shards, [0, 6])) as coordinator:
        header, tokens, layers = parsed(data := await exported(coordinator, TOKENS))
        _, _, shorter = parsed(await exported(coordinator, TOKENS[:37]))
    assert (tokens, header["identity"]["weights"]) == (TOKENS, location.revision)
    assert version_of(data) == 1 and header.keys() == {
        "model",
        "identity",
        "tokens",
        "block_tokens",
        "messages",
    }
    token_bytes = 2 * (16 + 16) * 2  # heads, a key and a value, F16
    assert [len(layer) for layer in layers] == [101 * token_bytes] * 6
    assert shorter == [layer[: 37 * token_bytes] for layer in layers]


async def test_a_file_of_version_1_still_opens():
    async def chunks():
        yield data

    data = (Path(__file__).parent / "samples/conversation-1.state").read_bytes()
    reader, (described, tokens, layers) = state_file.StateReader(chunks()), parsed(data)
    header = await reader.header()
    assert (header.model_dump(mode="json", exclude_unset=True), await reader.tokens(header)) == (
        described,
        tokens,
    )
    assert [block async for block in reader.blocks(header)] == layers


async def test_a_wrong_or_damaged_file_is_refused_and_changes_nothing(location, shards, tmp_path):
    async with coordinating(plan_for(location, shards, [0, 6], pages=8, context=128)) as coordinator:
        data = await exported(coordinator, TOKENS)
        rng, pages = random.Random(1), coordinator.served.engine.scheduler.pages
        await generate(coordinator, [5] * 120, 2, reuse=True)  # any page that is taken would be one of these
        cached, computed = list(pages.cached), watch_steps(coordinator)
        flipped = [0, 8, 12, 15, 30, len(data) - 1, *rng.sample(range(len(data)), 40)]
        damaged = [data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :] for at in flipped]
        damaged += [data[:at] for at in flipped] + [data + b"\n", data.replace(b"\n", b"\r\n"), b"GGUF" * 9]
        for file in damaged:
            with pytest.raises(LayerlineError, match=r"damaged|not a saved state|has version") as refusal:
                await imported(coordinator, file)
            assert refusal.value.reason == "InvalidState"
        assert (list(pages.cached), computed) == (cached, []) and is_idle(coordinator)

        await switch(coordinator, plan_for(location, shards, [0, 6], context=102))
        with pytest.raises(LayerlineError, match="101 tokens, but the limit here is 100"):
            await imported(coordinator, data)
        await switch(coordinator, plan_for(location, shards, [0, 6]), shortcuts=EngineOptions(prefixes=False))
        with pytest.raises(LayerlineError, match="prefix cache, which is turned off"):
            await imported(coordinator, data)
        assert await exported(coordinator, TOKENS) == data

    with served_file(write_tiny_model(tmp_path / "b.gguf", layers=6, seed=1)) as other:
        for model, named in [
            (other, "weights"),
            (with_options(location, value_type="bf16"), "value type: f16"),
        ]:
            async with coordinating(plan_for(model, shards, [0, 6])) as coordinator:
                with pytest.raises(LayerlineError, match=f"differs from this model in its {named}"):
                    await imported(coordinator, data)


@pytest.mark.parametrize(
    "mishap",
    [
        "move",
        pytest.param("shrink", marks=pytest.mark.long),
        pytest.param("preemption", marks=pytest.mark.long),
        "loss",
    ],
)
@pytest.mark.parametrize("way", ["export", "import"])
async def test_a_transfer_outlasts(location, shards, monkeypatch, mishap, way):
    async def meanwhile(turn):
        if turn != 7:
            return
        if mishap == "move":
            await switch(coordinator, plan_for(location, shards[::-1], [0, 1, 6], **room), overlap=True)
        elif mishap == "shrink":
            await switch(
                coordinator, plan_for(location, shards, [0, 3, 6], **room | {"pages": 12}), overlap=True
            )
            assert coordinator.served.engine.scheduler.pages.size == 12
        elif mishap == "preemption":
            coordinator.served.engine.scheduler._kv_cache.forget_contents()
        else:
            process.kill()
        await generate(coordinator, [3] * 40, 2)
        happened.append(mishap)

    async def place(*arguments):
        placed.append(await real_place(*arguments))
        await meanwhile(len(placed))

    room, happened, placed = {"pages": 24, "context": 192}, [], []
    standby = plan_for(location, shards, [0, 6], **room)
    async with coordinating(standby) as coordinator:
        expected, data = await generate(coordinator, TOKENS + MORE, 8), await exported(coordinator, TOKENS)
    with shard_processes(mishap == "loss") as doomed:
        ((process, address),) = doomed or [(None, shards[1])]
        plan = plan_for(location, [shards[0], address], [0, 3, 6], **room)
        async with coordinating(plan, standbys=(standby,)) as coordinator:
            await generate(coordinator, [5] * 160, 1, reuse=True)  # so that the state gets high pages
            if way == "export":
                assert await exported(coordinator, TOKENS, meanwhile=meanwhile) == data
            else:
                real_place = coordinator.served.engine.import_rows
                monkeypatch.setattr(coordinator.served.engine, "import_rows", place)
                await imported(coordinator, data)
                computed = watch_steps(coordinator)
                assert await generate(coordinator, TOKENS + MORE, 8, reuse=True) == expected
                assert min(computed) == len(TOKENS)
            assert happened and is_idle(coordinator)


async def test_a_saved_chat_is_the_start_of_its_next_prompt_under_every_template(tmp_path, shards):
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "A long answer. " * 9}]
    path = write_tiny_model(tmp_path / "long.gguf", layers=1)
    for template in sorted(public_data("templates").glob("*.jinja")):
        with served_file(path, template_text=template.read_text().replace("strftime_now(", "(")) as location:
            async with coordinating(plan_for(location, shards, [0, 1])) as coordinator:
                for known, more in [(chat, [{"role": "user", "content": "And?"}]), (chat[:1], [])]:
                    _, tokens, _ = parsed(await exported(coordinator, Chat(known)))
                    (later,) = await prepare_prompts(
                        coordinator.served, InferenceRequest([Chat(known + more)], GenerationOptions())
                    )
                    text = b"".join(map(coordinator.served.model.tokenizer.token_bytes, tokens)).decode()
                    assert later.tokens[: len(tokens)] == tokens and known[-1]["content"].strip() in text, (
                        template
                    )
