"""From a model's URI to immutable bytes that shards can read by range."""
