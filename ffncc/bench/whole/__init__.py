"""The races of whole models: texts to answers, and generation."""
