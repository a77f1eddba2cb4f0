"""Keeps connections to shards open between reconciles, since a TLS handshake costs as much as many calls."""

from layerline.protocol.shard_requests import Caller
from layerline.protocol.shard_state import ShardState
from layerline.rpc.clients import ShardClient


class ShardConnections:
    """A pool of connections to one replica's shards, by address."""

    def __init__(self) -> None:
        self._used: dict[str, ShardClient] = {}  # These have been used since the last sweep.
        self._unused: dict[str, ShardClient] = {}

    async def describe(self, address: str) -> ShardState:
        """Returns a shard's state.

        A connection that fails is closed, so that the next call does not wait out its back-off.
        """
        client = self._used.pop(address, None) or self._unused.pop(address, None) or ShardClient(address)
        try:
            state = await client.describe(Caller())
            # Two calls may share an address, since a new pod can have that of one which is still listed.
            self._used.setdefault(address, client)
            return state
        finally:
            if self._used.get(address) is not client:
                await client.close()

    async def sweep(self) -> None:
        """Closes the connections that have not been used since the last sweep."""
        unused, self._unused, self._used = self._unused, self._used, {}
        for client in unused.values():
            await client.close()

    async def close(self) -> None:
        self._unused |= self._used
        self._used = {}
        await self.sweep()
