"""The loop of `mmdecode chat`."""

from __future__ import annotations

import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from typer import Exit

from mmdecode.cli.answers import print_footer, print_text
from mmdecode.cli.media import Opened, open_one
from mmdecode.errors import MMDecodeError, require, unknown
from mmdecode.utils.terminal import printable

if TYPE_CHECKING:
    from mmdecode.api.chat import Chat

_HELP = (
    "Type a question. /image PATH adds an image or a video, /clear starts again, /quit leaves, and Ctrl-C stops an "
    "answer."
)
_COMMANDS = ("/image", "/video", "/clear", "/help", "/quit", "/exit")


class Conversation:
    def __init__(self, chat: Chat, images: list[Opened]) -> None:
        self.chat = chat
        self.first_images = images
        self.images = list(images)  # for the next question
        self.is_typed = sys.stdin.isatty()

    def run(self) -> None:
        """Until the input ends. A line that fails costs nothing else, but a script learns of it from the exit code."""
        if self.is_typed:
            with suppress(ImportError):  # line editing and history, which Windows lacks
                import_module("readline")
            _say(_HELP)
        has_failed = False
        while (line := self._read()) not in ("/quit", "/exit"):
            try:
                self._take(line)
            except MMDecodeError as error:
                has_failed = True
                _say(f"Error: {error}")
            except KeyboardInterrupt:
                if not self.is_typed:
                    raise
                _say("\n[Stopped. This turn is left out.]")
        if has_failed and not self.is_typed:
            raise Exit(2)

    def _read(self) -> str:
        try:
            return input("> " if self.is_typed and sys.stdout.isatty() else "").strip()
        except EOFError:
            return "/quit"

    def _take(self, line: str) -> None:
        word, _, rest = line.partition(" ")
        if word in ("/image", "/video"):
            require(rest.strip(), f"{word} takes the path of an image or a video.")
            self.images.append(open_one(rest.strip().strip("'\"")))  # a file dropped on a terminal comes in quotes
            _say("[It goes with the next question.]")
        elif word == "/clear":
            self.chat.messages.clear()
            self.images = list(self.first_images)
            _say("[Starting again.]")
        elif word == "/help":
            _say(_HELP)
        elif word.startswith("/"):
            raise unknown("command", word, _COMMANDS)
        elif line:
            print_footer(print_text(self.chat.stream(self.images, line)))
            self.images = []


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)
