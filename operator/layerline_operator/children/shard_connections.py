"""Keeps connections to shards from one pass to the next, since a TLS handshake costs many calls."""

from layerline.protocol.shard_requests import Caller
from layerline.protocol.shard_state import ShardState
from layerline.rpc.clients import ShardClient


class ShardConnections:
    def __init__(self) -> None:
        self._used: dict[str, ShardClient] = {}  # since the last sweep, by address
        self._unused: dict[str, ShardClient] = {}

    async def describe(self, address: str) -> ShardState:
        """A connection that fails is closed, so that the next call does not wait out its back-off."""
        client = self._used.pop(address, None) or self._unused.pop(address, None) or ShardClient(address)
        try:
            state = await client.describe(Caller())
            self._used.setdefault(address, client)  # a new pod may have the address of one still listed
            return state
        finally:
            if self._used.get(address) is not client:
                await client.close()

    async def sweep(self) -> None:
        """Closes those that have not been used since the last sweep."""
        unused, self._unused, self._used = self._unused, self._used, {}
        for client in unused.values():
            await client.close()

    async def close(self) -> None:
        self._unused |= self._used
        self._used = {}
        await self.sweep()
