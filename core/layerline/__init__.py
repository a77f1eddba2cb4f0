"""The code that the operator, the coordinator and the shards share.

None of it is a public API. docs/architecture.md has a map.
"""
