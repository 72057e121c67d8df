"""Defaults and limits that the command line shows without importing torch."""

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_VIDEO_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
DEFAULT_PAINTER = "deepseek-community/Janus-Pro-1B"
DEFAULT_PROMPT = "Describe this image."
DEFAULT_VIDEO_PROMPT = "Describe this video."
DEFAULT_MAX_NEW_TOKENS = 256
DETAILED_PROMPT = "Please describe this image in detail."
MARK = "verify:mark=true"  # the method of an audit

# Tokenising takes over 100 bytes per character. This leaves 15 characters for each token of a 128k context.
MAX_PROMPT_CHARACTERS = 2_000_000
FEWEST_TO_CALIBRATE, MOST_TO_CALIBRATE = 4, 200  # photos

FRAME_BUDGETS = {"cpu": 16, "mps": 32}  # of one video, unless frames or fps is given
ACCELERATOR_FRAME_BUDGET = 64  # on any other device
MAX_FRAMES = 768  # of one video
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".flv", ".ogv", ".wmv", ".3gp", ".h264"),
)
