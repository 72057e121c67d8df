"""Which model a run used."""

from dataclasses import asdict
from typing import Any

from mmdecode.api import hub_cache
from mmdecode.api.vlm import VLM
from mmdecode.core.approximation import EXACT
from mmdecode.core.prompt import digest
from mmdecode.jobs.settings import Settings

_SAMPLED = 256  # values of each weight that go into the hash


def identify(vlm: VLM, settings: Settings) -> dict[str, Any]:
    """For the manifest. A folder has no revision, so a sample of every weight is hashed too."""
    model, approximation = vlm.model, vlm.approximation
    flat = (weight.detach().flatten() for weight in model.parameters() if not weight.is_meta)
    samples = [values[:: max(1, len(values) // _SAMPLED)].clone() for values in flat]
    return {
        "name": str(model.name_or_path),
        "revision": _commit(str(model.name_or_path), settings),
        "weights": digest(*samples).hex()[:16],
        "dtype": str(model.dtype).removeprefix("torch."),
        **({} if approximation == EXACT else {"approximation": asdict(approximation)}),
    }


def _commit(name: str, settings: Settings) -> str | None:
    """From the hub's cache, since a model does not remember it. For one loaded elsewhere, only if there is no doubt."""
    snapshot = hub_cache.snapshot(name, settings.revision)
    if snapshot is None:
        return None
    return snapshot.name if settings.named or len(list(snapshot.parent.iterdir())) == 1 else None
