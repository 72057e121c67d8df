"""The slots that a method can fill. A method is a dataclass of settings; it may fill several slots."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from mmdecode.core.base import MethodBase
from mmdecode.core.context import MethodContext
from mmdecode.core.drafts import Proposer
from mmdecode.core.model import Adapter, Feature
from mmdecode.core.prompt import EmbeddedPrompt, Prompt
from mmdecode.core.request import Request
from mmdecode.core.scores import Evidence, Scores
from mmdecode.core.site import Site
from mmdecode.core.state import RequestState, Segment
from mmdecode.errors import UnsupportedError

T = TypeVar("T")

# A hook that asks the model first. `output = yield request` gives the side request's final `RequestOutput`,
# and a list of requests gives a list of them. Other requests go on meanwhile.
WithSideRequests = Generator[Request | Sequence[Request], Any, T]


class Search(ABC):
    """Chooses tokens from scores, for the requests that share their methods."""

    width = 1  # tree nodes that stay in the cache per generated token
    watches: Collection[int] = ()  # layers whose attention rows `Scores.attention` must provide
    takes_back = True  # False promises that a token is final as soon as it is in `row.tokens`

    def cache_room(self, row: RequestState) -> int:
        """The most nodes that the cache will hold after the prompt."""
        return row.request.max_new_tokens * self.width

    @abstractmethod
    def propose(self, rows: Sequence[RequestState]) -> None:
        """Add to each row's tree the nodes that the next pass must score."""

    @abstractmethod
    def advance(self, rows: Sequence[RequestState], scores: Scores) -> None:
        """Use a pass: extend or finish each row, and tell it which nodes to keep."""


class Method(MethodBase):
    """Hooks that any method may use. Layers are numbered as transformers' `hidden_states`."""

    runs_on: ClassVar[tuple[str, ...]] = ("text",)  # values of `Adapter.makes`
    needs: ClassVar[frozenset[Feature]] = frozenset()  # of the runner, besides what its base classes need
    rereads: ClassVar[bool] = False  # whether it uses an image again unchanged, so that its work is worth keeping
    prepares_first: ClassVar[bool] = False  # whether its `prepare` comes before the others', wherever it is listed
    takes_video: ClassVar[bool] = True  # False refuses a prompt that has one
    for_video: ClassVar[bool] = False  # whether it acts only on videos
    drops_frames: ClassVar[bool] = False  # whether its `prepare` does, so that a video may be too long before that

    @property
    def beam_width(self) -> int | None:
        """The number of beams, for a method that owns it."""
        return None

    def check(self, adapter: Adapter) -> None:
        """Refuse a model that this method cannot run on. Called before any heavy work."""
        if adapter.makes not in self.runs_on:
            raise UnsupportedError(
                f"{self.name} is for {' and '.join(self.runs_on)} generation, and this model generates "
                f"{adapter.makes}. `mmdecode methods` lists what runs on it."
            )

    def check_request(self, request: Request) -> None:
        """Refuse a request's options or its other methods, before any heavy work. Its prompt may be a stand-in."""

    def prepare(self, row: RequestState) -> Prompt | WithSideRequests[Prompt]:
        """The prompt to decode from. It may rewrite `row.prompt`, and may first yield side requests."""
        return row.prompt

    def taps(self, depth: int) -> Collection[int]:
        """Hidden states to keep for every scored token."""
        return ()

    def prompt_taps(self, depth: int) -> Collection[int]:
        """Hidden states to keep for the whole prompt, in `row.prefills[branch].states`."""
        return ()

    def search(self, engine: MethodContext) -> Search | None:
        """A search to replace the usual one."""
        return None

    def rewind(self, row: RequestState, length: int) -> None:
        """A guard has cut the answer back to `length` tokens. Forget what came after them."""

    def release(self, row: RequestState) -> None:
        """The request has left the engine: it ended, failed or was aborted. Free what is held for it."""


class Guide(Method, ABC):
    """Changes the next-token scores, from extra branches or from hidden states."""

    # True if it may put its own scores in the place of the other guides'. It then comes last, wherever it is listed.
    overrules: ClassVar[bool] = False

    def branches(
        self, row: RequestState
    ) -> Sequence[Prompt | EmbeddedPrompt] | WithSideRequests[Sequence[Prompt | EmbeddedPrompt]]:
        """Other prompts that are fed the same generated tokens, in the same passes. It may first yield requests."""
        return ()

    def start(self, row: RequestState) -> Any:
        """Per-request state, made after prefill and handed back in `Evidence.states`."""
        return None

    @abstractmethod
    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        """New scores [n, vocabulary] for n positions. `scores` come from the previous guide; never edit in place."""


class Dropper(Method, ABC):
    """Removes visual tokens. Every branch of a request makes its own choice."""

    needs = frozenset({Feature.EMBEDDINGS})

    # True promises to act only on `segment.prefix`, before the first layer. Hybrid decoders allow no more than that.
    before_decoder: ClassVar[bool] = False

    @abstractmethod
    def drop(self, segment: Segment) -> Iterator[int]:
        """Steer one prefill: `yield l` resumes just before layer l, and `yield depth` after the last layer."""


class Drafter(Method, ABC):
    """Guesses tokens ahead. It never changes the output."""

    needs = frozenset({Feature.DRAFTS})

    @property
    def size(self) -> int | None:
        """Nodes per tree, the root included; `None` to choose from the measured cost of a pass."""
        return None

    @abstractmethod
    def drafting(self, engine: MethodContext) -> Proposer:
        """The object that drafts for the requests that share these methods."""


class Intervention(Method, ABC):
    """Edits attention scores or hidden states inside the pass.

    An edit must depend only on its own token and its site. Drafts, beams and batches then give the same result.
    """

    needs = frozenset({Feature.EDITS})

    # False edits only the tokens whose scores are used: the prompt's last, and the generated ones.
    # That is cheaper, and leaves the rest of the prompt in the prefix cache.
    edits_prompt: ClassVar[bool] = True
    edits_branches: ClassVar[bool] = True  # False leaves the guides' branches alone, and on their fast kernels

    def layers(self, depth: int) -> Collection[int]:
        """The layers to edit, from 0 to `depth - 1`. The others keep their fast kernels."""
        return range(depth)

    def edit_scores(self, scores: Tensor, site: Site) -> Tensor:
        """New attention scores [heads, n, keys] in float32: scaled, and before the mask and the softmax."""
        return scores

    def read_attention(self, weights: Tensor, values: Tensor, site: Site) -> Tensor | None:
        """Look at the attention `weights` [heads, n, keys] and the `values` [kv heads, keys, size]; edit neither.

        It is asked only about tokens whose scores are used. If the method is a guide too, it finds a result [n, ...]
        in `Evidence.reading`.
        """
        return None

    def edit_mlp(self, output: Tensor, site: Site) -> Tensor:
        """A new output [n, d] of the layer's MLP: after any norm of its own, and before it joins the residual."""
        return output

    def edit_hidden(self, hidden: Tensor, site: Site) -> Tensor:
        """A new output [n, d] of the layer."""
        return hidden


def overrides(kind: type, hook: str) -> bool:
    """Whether a method's class has its own version of a hook that `Method` or `Intervention` gives a default."""
    default = getattr(Method if hasattr(Method, hook) else Intervention, hook)
    return issubclass(kind, Method) and getattr(kind, hook, default) is not default
