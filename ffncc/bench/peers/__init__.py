"""The other runtimes. Each module imports its runtime, so only that contender's process loads it."""
