"""Helpers that know nothing of decoding: files, images, videos, text and the machine's limits."""
