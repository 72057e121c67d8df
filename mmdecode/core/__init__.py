"""The types that methods, adapters, searches and runners share. Nothing here runs a model."""
