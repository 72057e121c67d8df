"""Defaults and limits that the command line shows without importing torch."""

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_PAINTER = "deepseek-community/Janus-Pro-1B"
DEFAULT_PROMPT = "Describe this image."
DEFAULT_MAX_NEW_TOKENS = 256
DETAILED_PROMPT = "Please describe this image in detail."
MARK = "verify:mark=true"  # the method of an audit

# Tokenising takes over 100 bytes per character. This leaves 15 characters for each token of a 128k context.
MAX_PROMPT_CHARACTERS = 2_000_000
FEWEST_TO_CALIBRATE, MOST_TO_CALIBRATE = 4, 200  # photos
