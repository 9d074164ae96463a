"""A program becomes TIR, and TVM makes machine code of it. Imported only on a cache miss."""
