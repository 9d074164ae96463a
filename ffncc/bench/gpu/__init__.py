"""The GPU suite: the program that an emitted folder carries, which checks, tunes and races its blocks."""
