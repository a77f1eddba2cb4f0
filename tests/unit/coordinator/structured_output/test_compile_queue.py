"""Checks whose grammar is compiled when, and who may use it afterwards."""

import asyncio
from types import SimpleNamespace

from layerline_coordinator.interface.output_format import OutputConstraint
from layerline_coordinator.serving.model import open_model
from layerline_coordinator.structured_output.compile_queue import check_grammar
from layerline_coordinator.structured_output.compiled_grammar import MaskRequest, ScopedGrammar
from layerline_coordinator.structured_output.grammar_builder import grammar_of
from support.range_server import range_server
from support.tiny import write_tiny_model


async def test_a_key_s_wide_grammars_keep_no_other_key_waiting_and_are_given_up_with_their_callers():
    compiling = set()

    def check(grammar, effort):
        if effort == "go on":
            compiling.add(grammar)
        elif effort == "give up":
            compiling.discard(grammar)
        return effort == "go on" and grammar.client == "modest"

    def start(text, client):
        tokenizer = SimpleNamespace(check_grammar=check)
        return asyncio.create_task(check_grammar(tokenizer, ScopedGrammar(text, client)))

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.01)

    async with asyncio.timeout(30):
        endless = [start(str(number), "greedy") for number in range(20)]
        await until(lambda: compiling)
        await start("a far longer grammar" * 1000, "modest")
        assert [grammar.client for grammar in list(compiling)].count("greedy") == 1
        for task in endless:
            task.cancel()
        await until(lambda: not compiling)
        await start("another", "modest")


async def test_a_compiled_grammar_serves_only_its_own_key_and_salt(tmp_path):
    write_tiny_model(tmp_path / "m.gguf", layers=1)
    with range_server(tmp_path) as server:
        tokenizer = open_model(server.location("m.gguf")).tokenizer
    own = ScopedGrammar(grammar_of(OutputConstraint("regex", "a+")), "key", "salt")
    await check_grammar(tokenizer, own)
    grammars = [own, own._replace(client="other"), own._replace(cache_salt="")]
    results = tokenizer.compute_masks(
        [MaskRequest(key, grammar, [], [], 0) for key, grammar in enumerate(grammars)]
    )
    assert [result is not None for result in results] == [True, False, False]
