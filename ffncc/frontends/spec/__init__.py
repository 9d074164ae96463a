"""Reads specs: their keys (`schema`), their weights (`layout`), and the graph (`blueprint`)."""
