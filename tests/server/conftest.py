import threading
from dataclasses import dataclass, field

import pytest

import mmdecode as mm
from tests.support import literate
from tests.support.serving import serving


@dataclass(frozen=True, eq=False)
class Brake(mm.Guide):
    """Holds the whole engine in its second step, until it is released. The first token is then on its way."""

    held: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)

    def guide(self, scores, evidence):
        if max(evidence.positions):
            self.held.set()
            assert self.released.wait(60)
        return scores


@pytest.fixture
def brake():
    brake = Brake()
    yield brake
    brake.released.set()


@pytest.fixture(scope="module")
def server():
    with serving(literate.vlm(), name="org/tiny", presets={"guarded": "vcd:alpha=2", "small": "fastv"}) as served:
        yield served
