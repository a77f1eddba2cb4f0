"""When a request's reader is woken with no token."""

from layerline_coordinator.engine.request_handle import RequestHandle


async def test_a_new_request_is_woken_only_after_a_whole_interval():
    handle = RequestHandle()
    handle.keep_alive()
    assert not handle.outputs.items
    handle.keep_alive()
    assert await handle.next() is None


async def test_a_request_that_has_had_a_token_is_woken_at_the_next_interval():
    handle, token = RequestHandle(), object()
    handle.put(token)
    assert await handle.next() is token
    handle.keep_alive()
    assert list(handle.outputs.items) == [(handle, None)]
