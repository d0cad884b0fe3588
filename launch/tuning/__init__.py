"""The choices that rest on measurement: the space of tiles, the cost model, and the tables."""
