"""Model files on the source's own disk: local files, downloads, and the cache that holds them."""
