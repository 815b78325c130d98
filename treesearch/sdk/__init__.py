"""The clients and their handles. Each operation is written once, as a coroutine: see `transport`."""
