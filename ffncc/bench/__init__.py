"""Racing ffncc against other runtimes."""
