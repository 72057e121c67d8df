"""Fast CPU arithmetic, each piece checked before it is used."""
