"""The Ray face: config, coordinator, row store and shard."""
