"""What `--dry-run` prints."""

import json
from dataclasses import asdict
from typing import Any

from typer import Exit

from mmdecode.jobs.previews import ShownImage, ShownRecord, preview
from mmdecode.utils.terminal import counted, printable


def preview_and_report(inputs: list[str], as_json: bool, **settings: Any) -> None:
    found = preview(inputs, **settings)
    if as_json:
        print(json.dumps(asdict(found)))
    else:
        for record in found.first:
            print(printable(_record(record)), end="\n\n")
        print(f"{counted(found.records, 'record')} would be answered; {len(found.first):,} shown.")
    if any(record.error for record in found.first):
        raise Exit(1)


def _record(record: ShownRecord) -> str:
    lines = [f"--- {record.where}" + ("" if record.tokens is None else f": {record.tokens:,} tokens")]
    lines += [
        f"[{'video' if image.times else 'image'} {number}: {_image(image)}]"
        for number, image in enumerate(record.images, 1)
    ]
    if record.options:
        lines.append(f"[its own settings: {json.dumps(record.options)}]")
    if record.text is not None:
        lines.append(record.text)
    else:
        lines += map(_message, record.messages)
    if record.error:
        lines.append(f"[it would fail: {record.error}]")
    return "\n".join(lines)


def _message(message: dict[str, Any]) -> str:
    parts = (part.get("text", f"<{part['type']}>") for part in message["content"])
    return f"{message['role']}: {''.join(parts)}"


def _image(image: ShownImage) -> str:
    facts = [image.file or "held in the record", "{}x{}".format(*image.size)]
    if image.times:
        facts.append(f"{counted(len(image.times), 'frame')} from {image.times[0]:.1f} to {image.times[-1]:.1f} s")
    if image.scaled is not None and image.scaled != image.size:
        facts.append("scaled to {}x{}".format(*image.scaled))
    if image.tokens is not None:
        facts.append(f"{image.tokens:,} tokens")
    return ", ".join(facts)
