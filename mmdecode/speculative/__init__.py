"""Drafters: methods that guess ahead."""

from mmdecode.speculative.draft_model import DraftModel
from mmdecode.speculative.msd import MSD
from mmdecode.speculative.ngram import NGram
from mmdecode.speculative.scd import SCD
from mmdecode.speculative.self_draft import SelfDraft

__all__ = ["MSD", "SCD", "DraftModel", "NGram", "SelfDraft"]
